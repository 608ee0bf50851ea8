"""Making torch.compile give a shape the same kernels in a resumed process as in an unbroken one.

torch compiles a function for the first shape that it meets, and for a second one makes a graph with dynamic sizes,
whose kernels are tuned to that second shape. All of these round differently, and a resumed process meets other shapes
first. So a run writes down the examples that its graphs were compiled for, and compiles for those again.

    examples.py     what is written down, and which example fits a call
    selection.py    chooses the graph whenever torch wants to compile
    internals.py    compiles for an example's sizes in place of the call's; it alone relies on torch's private names
"""
