class Loops:
    def __init__(self, r, peeled): pass
    def __enter__(self): return self
    def __exit__(self, *a): pass
    def iterate(self, run): return iter([run.item(i) for i in range(int(run.count))])
