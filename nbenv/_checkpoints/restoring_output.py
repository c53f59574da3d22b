"""`env.restore_output()`: goes on from an earlier version of a Kaggle notebook."""

from __future__ import annotations

from nbenv._base.system import explain
from nbenv._base.words import listing, plural
from nbenv._checkpoints import kaggle_output
from nbenv._checkpoints.messages import say
from nbenv._doctor.checks.run_checks import died, last_run_news
from nbenv._machine.report_records import NbenvError
from nbenv._session import Project, Session


def restore_output(session: Session, project: Project) -> None:
    paths = project.storage.paths
    outputs = kaggle_output.find_outputs(paths, session.platform)
    if not outputs:
        return
    if len(outputs) > 1:
        raise NbenvError(
            f"Several earlier outputs of this project are attached: {listing(str(each.place) for each in outputs)}. "
            "Remove all but the one to go on from, under Input in the notebook's sidebar."
        )
    [output] = outputs
    try:
        brought = None if kaggle_output.was_brought_in(output, paths) else kaggle_output.bring_in(output, paths)
    except OSError as error:
        raise NbenvError(
            f"The earlier output in {output.place} could not all be brought in ({explain(error)}). "
            "Nothing was overwritten, and another call goes on from here."
        ) from error
    project.attached = ()
    if brought is None:
        return
    last_run = session.record().read_again(project.storage, session.platform) if project.request.record else None
    project.last_run = last_run or project.last_run
    session.look()
    lines = [_summary(output, brought)]
    if last_run:  # which the panel could not know of, and in a saved version cannot be redrawn with
        facts = session.facts(project)
        news = last_run_news(facts)
        lines += [f"Last run: {news}"] if news else [finding.message for finding in died(facts)]
    for line in lines:
        say(line)


def _summary(output: kaggle_output.Output, brought: kaggle_output.Brought) -> str:
    checkpoints = [path.relative_to("model").as_posix() for path in brought.checkpoints]
    named = checkpoints if len(checkpoints) <= 4 else [plural(len(checkpoints), "checkpoint")]
    others = [plural(len(brought.files), "other file")] if brought.files else []
    summary = f"Brought {listing([*(named or ['no checkpoint']), *others])} from {output.place}."
    if brought.left:
        more = f" and {len(brought.left) - 1} more" if len(brought.left) > 1 else ""
        summary += f" The project already has {brought.left[0]}{more}, and keeps its own."
    return summary
