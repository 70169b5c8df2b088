"""The training benchmark: python -m bench.train --help"""
