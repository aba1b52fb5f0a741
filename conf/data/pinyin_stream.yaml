# @package _global_
defaults:
  - /hydra/harness_schema/pinyin_stream@data
  - _self_

batch_size: 1024

data:
  _target_: harness.loading.data.pinyin_stream.workload.PinyinStream
  name: pinyin_stream
  path: null         # files, a folder, a saved dataset or a hub name; null: generated samples
  generated: false   # true lets open_loader read the generated samples
  limit: null        # a seeded subset of this many files
  on_error: fail     # or skip
  exclude: null      # a list of files or rows to leave out, as task=scan writes it
  concurrency: 32    # requests to S3 that a worker has in flight
  anonymous: false   # read S3 without keys
  requester_pays: false  # accept the charges of a requester-pays bucket
  hub_config: null   # of a hub dataset that has several
  text_field: null   # null: content, else text
  encoding: null     # null: detect UTF-8, UTF-16 or GB18030 in each file
  max_samples: null  # in an epoch, on all ranks together
  vocabulary: null   # a BERT hub name, tokenizer.json or vocab.txt; null: the built-in one
  full_odds: 6       # the odds that a span is typed in full,
  initials_odds: 2   # as initials,
  mixed_odds: 2      # or with each syllable either way
