"""What the terminal says of a run's sampling risk, its privacy and a backdoor."""

from fedflower.core.files import Record
from fedflower.runs.figures import shown_epsilon
from fedflower.runs.result import Run
from fedflower.server.setup import Server
from fedflower.strategies import tier


def opening_lines(server: Server) -> list[str]:
    """Return what to say before the first round."""
    driver, deployment = server.driver, server.experiment.deployment
    lines = [driver.sampling_risk] if driver.sampling_risk and server.needs_clients else []
    if server.settings.has_secure_sums and server.needs_clients:
        lines.append(_of_secure_sums(server))
    if not (budget := driver.privacy):
        return lines
    if budget.claimed_epsilon is None:
        return [*lines, "Privacy: none is claimed, since repeatable noise follows the seed."]
    most = budget.most_after(server.settings.rounds - server.state.round)
    unit = "image of a client" if server.settings.has_image_privacy else "client"
    lines.append(
        f"Privacy: epsilon at most {shown_epsilon(most)} for each {unit}, at delta "
        f"{budget.mechanism.delta:g}. "
    )
    if deployment is None:
        lines[-1] += "It holds against the model's users; a simulation holds all the data."
    elif server.settings.has_image_privacy:
        lines[-1] += "Clients add the noise; with --max-epsilon, they trust no server."
    elif deployment.real_edges:
        lines[-1] += "It holds against the cloud and the model's users; edges see updates."
    else:
        lines[-1] += (
            "It holds against the model's users; without real edges the cloud sees updates."
        )
    return lines


def _of_secure_sums(server: Server) -> str:
    deployment, strategy = server.experiment.deployment, server.driver.strategy
    assert isinstance(strategy, tier.EdgeOptions)
    assert strategy.secure_aggregation is not None
    line = f"Secure aggregation: each sum is of {strategy.secure_aggregation.least} or more clients"
    if deployment is None:
        return f"{line}. A simulation adds the same integers without the masks."
    if deployment.certs:
        return f"{line}, who sign with their certificates."
    return f"{line}. Without certificates, that holds only while servers follow the protocol."


def progress(metrics: Record) -> str:
    """Return what follows the accuracy in the progress line."""
    spent, success = metrics.get("epsilon"), metrics.get("backdoor_success")
    text = "" if spent is None else f", epsilon {shown_epsilon(spent)}"
    return text + ("" if success is None else f", backdoor {success:.1%}")


def closing_lines(server: Server, run: Run) -> list[str]:
    """Return what to say of a completed run."""
    lines, kept = [], run.summary["best_round"] or run.summary["round"]
    budget = server.driver.privacy
    if budget and budget.claimed_epsilon is not None:
        spent = f"epsilon {shown_epsilon(budget.epsilon)} at delta {budget.mechanism.delta:g}"
        lines.append(f"Privacy spent: {spent}")
    if budget and budget.is_spent(server.state) and run.summary["stopped_early"]:
        limit = "its epsilon" if server.settings.has_image_privacy else "max-epsilon"
        lines.append(f"The run has ended early, since one more round could pass {limit}")
    for line in run.metrics:
        if line["round"] == kept and (success := line.get("backdoor_success")) is not None:
            lines.append(f"The backdoor succeeds on {success:.1%} of patched images")
    return lines
