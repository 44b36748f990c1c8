# The server that tests/python/test_search_llama.py talks to.
name: kiln-llama
channels:
  - conda-forge
dependencies:
  - llama.cpp=*=cpu*
