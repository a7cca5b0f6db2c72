"""`python -m jaxfda`: both methods, on the Fort Collins temperatures."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jaxfda as fda

_YEARS = [1900, 1999]


def _hot_days(name: str, curves: fda.Curves, threshold: float) -> str:
    typical = fda.global_frechet(curves.ids, fda.exceedance(fda.smooth(curves, bandwidth=14)))
    days = fda.exceedance(curves, interpolation="step")
    counted = fda.global_frechet(curves.ids, days, order=curves.ids)
    smoothed = np.asarray(typical.predict(_YEARS).time_above(threshold))
    band = fda.bootstrap_band(
        counted, lambda fit: fit.expected_time_above(_YEARS, threshold), jax.random.key(0)
    )
    counts = [
        f"{count:.1f} ({low:.0f} to {high:.0f})"
        for count, low, high in np.transpose([band.estimate, band.lower, band.upper])
    ]
    paper = f"{smoothed[0]:5.1f} -> {smoothed[1]:4.1f}"
    return f"  {name} >= {threshold} F    {paper}      {counts[0]} -> {counts[1]}"


def _july_peak(maximum: fda.Curves) -> str:
    daily = np.asarray(maximum.values)
    june, peak = fda.Curves.from_grid(daily[:, :30]), daily[:, 30:61].max(1)
    fit = fda.expectile_regression(june[:-1], peak[:-1], level=[0.5, 0.95], neighbours=40)
    mean, upper = np.asarray(fit.predict(june[-1]))[0]
    return f"  mean {mean:.1f} F, 0.95 expectile {upper:.1f} F; it reached {peak[-1]:.0f} F"


def main() -> None:
    data = fda.datasets.fort_collins()
    # Nearly all the time goes on compiling, which the two examples can do side by side.
    with ThreadPoolExecutor(1) as background:
        july = background.submit(_july_peak, data.maximum)
        print("Summer days at Fort Collins, Colorado, 1900 -> 1999\n")
        print(f"{'':21}paper's method    expected count of actual days (95% band)")
        print(_hot_days("average", data.average, 70))
        print(_hot_days("maximum", data.maximum, 85))
        print(
            "\nThey differ because the paper times a typical curve, smoothed over 14 days on each"
        )
        print("side, which flattens the short hot spells that a count of actual days includes.")
        print("The bands allow for one summer resembling the next.\n")
        print("The hottest day of July 1999, predicted from that June's daily maxima:")
        print(july.result())
    print("\nData: Colorado Climate Center, by way of the R package extRemes.")


if __name__ == "__main__":
    main()
