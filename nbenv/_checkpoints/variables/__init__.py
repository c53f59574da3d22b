"""Finds the variables that a loop changes, records them, and puts them back. It knows nothing of folders or positions.

frames, bytecode, stack, calls              a frame's variables, and which of them its code will read
kinds, arrays, library_objects              take a value apart, and fill it again
reach, watches, switches, loop_variables    find the values as the loop begins, and notice a change
recording, entries, blocks                  write the changes down
restoring, rebuilding, moving, undoing      put them back, also on another machine, or take them back
"""
