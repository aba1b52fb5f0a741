# @package _global_
defaults:
  - /hydra/harness_schema/zoe_mix@data
  - _self_

batch_size: 4  # one sequence can hold hundreds of MB of tiles

data:
  _target_: harness.loading.data.zoe_mix.workload.ZoeMix
  name: zoe_mix
  path: null        # a mix file, or one file of conversations; null: generated samples
  generated: false  # true lets open_loader read the generated samples
  limit: null       # a seeded subset of this many rows
  on_error: fail    # or skip
  exclude: null     # a list of files or rows to leave out, as task=scan writes it
  concurrency: 32   # requests to S3 that a worker has in flight
  anonymous: false  # read S3 without keys
  requester_pays: false  # accept the charges of a requester-pays bucket
  media_root: null  # null: paths start at the file that names them
  tokenizer: null   # a hub name, a tokenizer.json, or bytes; open_loader needs one

  image_size: 448
  image_token_length: 1024  # tokens for each tile
  process_type: anyres      # or dynamic
  min_patch_grid: 1
  max_patch_grid: 6
  normalize_type: imagenet  # or clip, siglip
  max_num_frame: 8
  max_fps: 1
  audio_tokens_per_second: 12.5
  text_audio_interval_ratio: null  # such as [1,10,4,10]

  pack: none  # or source, across
  max_length: 32768
  too_long: ${.on_error}  # fail, skip or truncate
  variable_length: false  # true pads to the batch's longest, not to max_length
  position_ids: false
  reset_position_ids: false
  loss_mask: false
  shift_token: false
  cu_seqlens: false
  causal_mask: false
  reset_attention_mask: false
