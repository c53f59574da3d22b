"""A wrapped loop: its position, what it reads, and when it is saved.

loop, readers                               the generator, and who may read it
starter, turns, sighting, chooser           find the outermost loop's run, which run_identity keeps up to date
run, level, feeds, data_loaders             bring each loop to its position
loader_workers                              follow the random generators of a DataLoader's workers
tracker, way_back, release_0_3              put the variables back
save_timer, signals, loop_saver             say when to save, and write in the background
loop_files, and the other *_files           follow the files that the loop reads and writes

A resume into an inner loop runs the code between the loops again. Two things make that exact. A mark is a record of
the small values only, taken as an iteration begins and around each inner loop, and the resume puts each back as it
passes that point. A home is the way to a value that such code has made, which the resume fills in place.
"""
