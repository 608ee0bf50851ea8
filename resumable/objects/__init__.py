"""Finding the state inside ordinary Python objects, and putting it back in place, with no pickle.

Read the modules in this order:

    kinds           what a value is, and whether to look inside it; with `ownership` for whose code it is
    slots           an object's attributes, or a function's variables, by name
    walk            everything that can be reached from an object, each with a path
    copies          one thing as it was, to see what has changed
    watch           noticing quickly that nothing has changed
    snapshot        undoing what a forward pass has changed
    rewind_point    undoing all that half a step has changed, or knowing that it cannot be done; with `uncopied`
    known_code      whether any code reads a name, which tells state from a record of the last batch
    changes         what has changed, as plain data, and the way back
    baseline        objects as the script has built them, against which a checkpoint is made
    packing         new values as plain data; with `blanks`, `tensor_packing` and `function_packing` for their parts
    tables          the same for pandas; `odd_arrays` for NumPy's arrays of objects, and `byte_buffers` for Python's
    frames          the variables of running code; with `control_flow` for its loops, and what it still needs
"""
