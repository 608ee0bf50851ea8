"""`rs.protect`: exact resume for a loop that is not ours.

    protection      rs.protect itself, with its `options`
    session         what all three clients do with the life cycle
    process_end     ending a run that no `with` block surrounds
    loops/          a script's own `for` loops
    hugging_face    transformers' Trainer
    lightning       Lightning's Trainer

Each client resumes in the same way. It lets the script run up to where it was, and restores the state there.
"""
