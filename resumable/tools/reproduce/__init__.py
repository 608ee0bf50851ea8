"""`resumable reproduce`: train a stretch of a run again, and compare every bit.

The *original* is the run that is reproduced. A *stretch* is the steps that are trained again. It has one or more
*legs*, each of which is a launch of the script that ends at one of the original's checkpoints. Read in this order:

    command         rs.reproduce, which forks the original and trains leg after leg
    stretch         chooses the steps and the legs
    comparison      compares the metrics, the data's checksums and the checkpoints
    variables       the same for the tensors in a script's plain variables
    output_files    puts back the files that the script's loop writes to
    changes         finds what is not as it was: files, versions, hardware, settings and data
    statement       puts the result into words

`lifecycle/reproduction_guide.py` is the side that runs inside the script.
"""
