site_name: stagedflow
site_description: Faster, safer cond, scan and while_loop for JAX
site_dir: dist/site
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, examples, stagedflow]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            filters: ["!^_"]

nav:
  - Home: index.md
  - Guide:
      - Moving from lax: from-lax.md
      - The operations: operations.md
      - Tools: tools.md
      - Troubleshooting: troubleshooting.md
      - Trees: tree.md
      - Writing a primitive: extending.md
  - Speed and accuracy:
      - Performance: performance.md
      - GPUs and TPUs: gpu.md
      - Numerics: numerics.md
      - Math in kernels: math.md
      - Limitations: limitations.md
  - Reference:
      - API reference: api.md
      - Docstrings: reference.md
      - Changelog: repository/CHANGELOG.md
  - Development:
      - Contributing: repository/CONTRIBUTING.md
      - Architecture: architecture.md
      - Testing: testing.md
