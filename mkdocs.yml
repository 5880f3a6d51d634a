site_name: alf_ddp
site_description: "Reinforcement learning in PyTorch: the same run on any number of workers"
use_directory_urls: false  # so that the site opens from a folder
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/
hooks: [docs/hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            members_order: source
            show_source: false

nav:
  - Getting started:
      - Overview: index.md
      - tutorial.md
      - concepts.md
      - recipes.md
      - stable-baselines3.md
      - alf.md
      - robots.md
  - How-to guides:
      - Train and use a policy:
          - environments.md
          - python.md
          - resuming.md
          - policies.md
          - experiments.md
          - callbacks.md
          - fine-tuning.md
      - Harder problems:
          - diagnosing.md
          - reward-bonuses.md
          - privileged-observations.md
          - curricula.md
          - hard-tasks.md
          - structured-actions.md
          - multi-agent.md
      - More hardware:
          - distributed.md
          - gpu.md
          - clusters.md
      - Your own code:
          - extending.md
          - writing-an-algorithm.md
          - tensor-environments.md
          - adaptive.md
          - bert.md
  - Explanations:
      - exact.md
      - recording.md
      - speed.md
      - architecture.md
  - Reference:
      - configuration.md
      - algorithms.md
      - runs.md
      - checkpoints.md
      - benchmarks.md
      - platforms.md
      - changelog.md
      - contributing.md
  - API reference:
      - api/alf_ddp.md
      - api/training.md
      - api/environments.md
      - api/algorithms.md
      - api/networks.md
      - api/policies.md
      - api/comparison.md
      - api/recording.md
      - api/distributed.md
      - api/adaptive.md
