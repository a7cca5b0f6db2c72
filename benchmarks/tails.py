"""The automatic tail fit beside its rivals on real tasks, and on simulations with known answers.

python benchmarks/tails.py [losses] [speed] [extremes] [censoring] [bands]   (needs `peers`)
"""

import sys
import warnings

import jax
import numpy as np
from measure import best_times, duration, header, in_fresh_process, row, timed
from scipy import stats
from tail_data import design_tasks, later_tasks, six_tasks
from tail_rivals import boosting, forest, linear, loss

import jaxfda as fda

# A level, and the power of the residual in its loss: 1 for a quantile and 2 for an expectile.
TARGETS = (0.9, 1), (0.5, 1), (0.99, 1), (0.9, 2), (0.5, 2), (0.99, 2)


def ours(task, level, power=1, **options):
    regress = fda.quantile_regression if power == 1 else fda.expectile_regression
    fit = regress(task.x, task.y, level, groups=task.groups, **options)
    return np.asarray(fit.predict(task.x_test))


def compare(task, level, power):
    """The rivals' test losses, and ours last. scikit-learn boosts no expectile."""
    forecasts = [linear(task, level, power), forest(task, level, power)]
    forecasts += [boosting(task, level)] if power == 1 else []
    return [loss(task.y_test - x, level, power) for x in (*forecasts, ours(task, level, power))]


def losses(suites=(six_tasks, design_tasks, later_tasks)):
    names = [f"{'Quantile' if power == 1 else 'Expectile'} {level}" for level, power in TARGETS]
    for tasks in suites:
        header(tasks.__name__, "Linear", "Forest", "Boosting", "Paper's", "Automatic", *names)
        table = []
        for name, task in tasks().items():
            found = [compare(task, *target) for target in TARGETS]
            table.append([each[-1] / min(each[:-1]) for each in found])
            *rivals, own = found[0]
            papers = loss(task.y_test - ours(task, 0.9, slopes=1), 0.9)
            shown = (f"{x:.4g}" for x in (*rivals, papers, own))
            row(name, *shown, *(f"{x:.2f}" for x in table[-1]))
            jax.clear_caches()
        for name, summary in (("Geometric mean", stats.gmean), ("Worst", np.max)):
            row(name, *[""] * 5, *(f"{x:.2f}" for x in summary(table, 0)))


def first_call(name, power, options):
    task = six_tasks()[name]
    return timed(lambda: ours(task, 0.9, power, **options))[0]


def speed():
    """W11. First calls are the best of two, for a quantile and then an expectile."""
    header("Task", "Curves", "Warm", "Forest", "Ratio", "First call", "First call, paper's")
    for name, task in six_tasks().items():
        ours(task, 0.9)
        own, rival = best_times([lambda t=task: ours(t, 0.9), lambda t=task: forest(t, 0.9)])
        first = (
            ", ".join(
                f"{min(in_fresh_process(first_call, name, power, options) for _ in range(2)):.1f} s"
                for power in (1, 2)
            )
            for options in ({}, {"slopes": 1})
        )
        size = "{:,} × {}".format(*task.x.shape)
        row(name, size, duration(own), duration(rival), f"{rival / own:.1f}×", *first)


def design(rng, count):
    """Noisy curves of four components, and a response's true trend and scale."""
    scores = rng.normal(size=(count, 4)) / [1, 1.5, 2, 3]
    basis = np.sin(np.pi * np.outer(np.arange(1, 5), np.linspace(0, 1, 40)))
    curves = scores @ basis + rng.normal(0, 0.1, (count, 40))
    return curves, 2 * scores[:, 0] + np.sin(2 * scores[:, 1]), np.exp(0.75 * scores[:, 1]) / 2


def extremes(replicates=100):
    header("Noise", "Curves", "0.99 passed", "In 0.5-2%", "0.999 passed", "In 0.02-0.4%")
    for name, noise in (("Gaussian", stats.norm()), ("t₅", stats.t(5))):
        for count in (1000, 3000):
            rates = []
            for rng in map(np.random.default_rng, range(replicates)):
                (x, trend, scale), (new, centre, unit) = design(rng, count), design(rng, 2000)
                y = trend + scale * noise.rvs(count, random_state=rng)
                found = np.asarray(fda.quantile_regression(x, y, [0.99, 0.999]).predict(new))
                rates.append(noise.sf((found.T - centre) / unit).mean(1))
            cells = [
                (f"{rate.mean():.2%}", f"{np.mean((low <= rate) & (rate <= high)):.0%}")
                for rate, low, high in zip(
                    np.transpose(rates), (5e-3, 2e-4), (0.02, 4e-3), strict=True
                )
            ]
            row(name, f"{count:,}", *cells[0], *cells[1])


NORMAL_EXPECTILES = {0.75: 0.43633, 0.9: 0.86159}
CENSORS = {
    "Independently of everything": lambda rng, trend: rng.normal(1.65, 2.3, len(trend)),
    "Depending on the curve": lambda rng, trend: trend + rng.normal(0.37, 0.5, len(trend)),
    "At one fixed limit": lambda rng, trend: np.full(len(trend), 1.17),
}


def censoring(replicates=20):
    """The mean bias of the 0.75 expectile, from 1,500 curves."""
    warnings.filterwarnings("ignore", "The top", fda.JaxfdaWarning)
    header("Censored", "Share", "Ignored", "Automatic", "Paper's")
    papers = {"slopes": 2, "neighbours": 300}
    for name, censor in CENSORS.items():
        found = []
        for rng in map(np.random.default_rng, range(replicates)):
            (x, trend, scale), (new, centre, unit) = design(rng, 1500), design(rng, 500)
            y, limit = trend + scale * rng.normal(size=1500), censor(rng, trend)
            fits = (
                fda.expectile_regression(x, np.minimum(y, limit), 0.75, **options)
                for options in ({}, {"censored": y > limit}, {"censored": y > limit} | papers)
            )
            truth = centre + NORMAL_EXPECTILES[0.75] * unit
            found.append([np.mean(y > limit), *(np.mean(f.predict(new) - truth) for f in fits)])
        share, *biases = np.mean(found, 0)
        row(name, f"{share:.0%}", *(f"{x:.3f}" for x in biases))


def bands(replicates=20):
    """How often 95% pointwise bands cover the true 0.9 expectile and quantile, from 300 curves."""
    options = {"replicates": 99, "simultaneous": False}
    header("At level 0.9", "Covered")
    for name, regress, tail in (
        ("expectile", fda.expectile_regression, NORMAL_EXPECTILES[0.9]),
        ("quantile", fda.quantile_regression, stats.norm.ppf(0.9)),
    ):
        covered = []
        for rng in map(np.random.default_rng, range(replicates)):
            (x, trend, scale), (new, centre, unit) = design(rng, 300), design(rng, 30)
            fit, truth = regress(x, trend + scale * rng.normal(size=300), 0.9), centre + tail * unit
            band = fda.bootstrap_band(
                fit, lambda f, x=new: f.predict(x), jax.random.key(0), **options
            )
            covered.append(np.mean((band.lower <= truth) & (truth <= band.upper)))
        row(name, f"{np.mean(covered):.1%} ± {np.std(covered) / replicates**0.5:.1%}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["losses", "speed", "extremes", "censoring", "bands"]:
        globals()[part]()
