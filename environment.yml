# conda env create -f environment.yml && conda activate cnnvit && ./run_all.sh
# PyTorch's makers publish no conda packages, so pip installs it with the rest of pyproject.toml.
name: cnnvit
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pip:
      - --editable=.[test]
