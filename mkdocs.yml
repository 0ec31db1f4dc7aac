site_name: sb3-paper-algos
site_description: The agents of the classic deep RL papers as fast, resumable Stable-Baselines3 classes
use_directory_urls: false  # so that site/index.html opens without a server
hooks: [docs/theme/generate_pages.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, sb3_paper_algos]
extra_css: [theme/extra.css]
extra:
  generator: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # system fonts, so that no page contacts another host
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.top, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: sphinx
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Getting started:
      - Overview: index.md
      - from-sb3.md
      - commands.md
  - Guides:
      - presets.md
      - changing-a-model.md
      - resuming.md
      - env-state.md
      - tuning.md
      - reproducing.md
      - cluster.md
      - rl-zoo.md
      - adding-an-algorithm.md
  - Algorithms:
      - dqn2013.md
      - dqn2015.md
      - double_dqn.md
      - mfec.md
      - ddpg2016.md
      - async.md
      - gorila.md
      - dsr.md
      - atari.md
  - Reference:
      - API:
          - Overview: api.md
          - api/algorithms.md
          - api/methods.md
          - api/functions.md
          - api/components.md
          - api/errors.md
      - architecture.md
      - files.md
      - provenance.md
      - equations.md
  - Results:
      - results.md
      - speed.md
