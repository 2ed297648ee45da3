# From the top of a checkout: conda env create -f environment.yml
name: advisor-nb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - h5netcdf>=1.3
  - h5py>=3.10
  - ipykernel
  - ipython>=8.12
  - matplotlib-base>=3.8
  - nbformat
  - numpy>=1.26
  - pandas>=2.1
  - papermill
  - platformdirs>=4
  - rich>=13
  - xarray>=2024.1
  - pip
  - pip:
      # With it come iced-x86 and pycxxfilt, from PyPI, on Linux only.
      - .
