"""Each row beside its peer, interleaved on one test bed: python -m benchmarks [ROW...]"""
