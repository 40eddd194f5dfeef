"""What all edits share: the draft and its undo, refusals, the account, and changes to tapes."""
