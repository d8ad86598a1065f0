"""obsbuf beside its peers. docs/benchmarks.md gives the method and the current figures."""
