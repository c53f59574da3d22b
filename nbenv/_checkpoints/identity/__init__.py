"""What decides the result of a loop, by which it knows its own earlier run. docs/experiments.md has the rules.

sources, outputs, temporaries, code_summary     sum up code, without what only shows something
loop_survey, findings, usage, reached_*         walk from the loop to what it reads
values, texts, contents, samples                make the trait of one value
above, seeds                                    read from the code above the loop where values have come from
traits, identity, wording                       compare two runs, and word the difference
saved_traits, trained, restored, splits         decide what may differ though nothing was edited

Traits are compared one by one, and not as one hash, so that a difference has a name, rounding is allowed for, and a
setting that a library's next release adds is no edit.
"""
