hydra:
  run:
    dir: outputs/${harness_run_name:}
  sweep:
    dir: /data/results/sweep
    subdir: '1'
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra_plugins.loader_harness_sweeper.HarnessSweeper
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    guard:
      _target_: harness.cli.main.SecretGuard
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.sweep.dir='results/sweep'
    - hydra.mode=MULTIRUN
    - hydra.sweep.dir='/data/results/sweep'
    - hydra.sweep.subdir='1'
    - hydra.job.name='backend.workers=1'
    task:
    - data=image_folder
    - data.path='images'
    - data.size=16
    - batch_size=2
    - device=cpu
    - backend.workers=1
    - measure.epochs=1
    - measure.repeats=2
  job:
    name: backend.workers=1
    chdir: false
    override_dirname: backend.workers=1,batch_size=2,data.path='images',data.size=16,data=image_folder,device=cpu,measure.epochs=1,measure.repeats=2
    id: '1'
    num: 1
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /data
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /data/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: /data/results/sweep/1
    choices:
      experiment: null
      launcher: null
      backend: torch_loader
      sampler: chunked
      data: image_folder
      task: bench
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: harness
      hydra/launcher: basic
      hydra/output: default
  verbose: false
