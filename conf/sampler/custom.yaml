defaults:
  - /hydra/harness_schema/custom_sampler@_here_
  - _self_

_target_: harness.loading.samplers.listed.CustomSampler
name: custom
target: null  # file.py:MySampler, a torch sampler or batch sampler of yours
args: {}      # for it: +sampler.args.NAME=VALUE
