# conda env create -f environment.yml && conda activate stancelab && pip install -e .
# pip then adds only stancelab, eldc, hydra-joblib-launcher and selectolax.
name: stancelab
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.14
  - pip
  - chardet>=7.8
  - dateparser>=1.5
  - filelock>=4.2
  - ftfy>=6.3
  - gensim>=4.4
  - huggingface_hub>=1.0
  - hydra-core>=1.3.2,<1.4
  - jinja2>=3.1
  - joblib>=1.4
  - matplotlib-base>=3.9
  - numba>=0.62
  - numpy>=2.0
  - omegaconf>=2.3
  - platformdirs>=4.0
  - pooch>=1.8
  - protobuf>=5
  - pyarrow>=17
  - pydantic>=2.9
  - pytorch>=2.9
  - pytorch-lightning>=2.6
  - python-calamine>=0.12
  - pyyaml>=6.0.1
  - rapidfuzz>=3.9
  - regex>=2024.9
  - rich>=13.9
  - rjieba>=0.1.13
  - safetensors>=0.5
  - scikit-learn>=1.6
  - scipy>=1.14
  - sentencepiece>=0.2
  - smart_open>=7.5
  - backports.zstd
  - threadpoolctl>=3.5
  - tokenizers>=0.22
  - torchmetrics>=1.8
  - tqdm>=4.66
  - transformers>=5.18
  - wandb>=0.22
  - xlsxwriter>=3.2
