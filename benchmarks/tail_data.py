"""Tail-forecasting tasks on real data: the six of `tail_tasks.py`, and 28 more.

`tail_tasks.py` and its `data/` are looked for in $JAXFDA_TASKS, or in `../shared`.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.append(os.environ.get("JAXFDA_TASKS", str(Path(__file__).parents[2] / "shared")))
from tail_tasks import DATA, glucose_windows, split, windows
from tail_tasks import tasks as six_tasks

__all__ = ["design_tasks", "later_tasks", "six_tasks"]


def design_tasks():
    """The tasks on which the automatic fit was designed."""
    return electricity() | weather() | covid() | activity() | others()


def electricity():
    table = pd.read_csv(DATA / "victoria_electricity.csv.gz")
    heat, next_heat, start = windows(table.temperature, 48, 48, 48)
    load = windows(table.demand, 48, 48, 48)[0]
    days = start // (48 * 14), start < 48 * 730
    before, after, hour = windows(table.demand, 48, 6, 19)
    return {
        "peak demand from temperature": split(heat, load.max(1), *days),
        "Melbourne's maximum tomorrow": split(heat, next_heat.max(1), *days),
        "demand in three hours": split(before, after[:, -1], hour // (48 * 14), hour < 48 * 730),
    }


def weather():
    table, found = pd.read_csv(DATA / "fort_collins_weather.csv"), {}
    month, week, start = windows(-table.MnT, 30, 7, 21)
    found["coldest night next week"] = split(month, week.max(1), start // 365, start < 365 * 70)
    month, week, start = windows(table.Prec, 30, 7, 14)
    found["rain next week"] = split(month, week.sum(1), start // 365, start < 365 * 70)
    daily = pd.read_csv(DATA / "canadian_weather_daily.csv")
    heat = daily.pivot(index="place", columns="day", values="Temperature.C")
    rain, station = np.log10(daily.groupby("place")["Precipitation.mm"].sum()), np.arange(35)
    found["Canadian precipitation"] = split(heat, rain, station, station % 3 > 0)
    return found


def covid():
    table = pd.read_csv(DATA / "upstream/all-states-history.csv")

    def stretches(column, future):
        panel = table.pivot(index="date", columns="state", values=column).loc["2020-05-01":]
        states = table.state.drop_duplicates().sort_values()
        parts = [windows(panel[state].fillna(0), 28, future, 7) for state in states]
        return map(np.concatenate, zip(*parts, strict=True))

    cases, next_cases, start = stretches("positiveIncrease", 7)
    _, deaths, _ = stretches("deathIncrease", 7)
    patients, later, _ = stretches("hospitalizedCurrently", 7)
    weeks = start // 14, start < 196
    return {
        "cases next week": split(cases, next_cases.sum(1), *weeks),
        "deaths next week": split(cases, deaths.sum(1), *weeks),
        "hospital patients in a week": split(patients, later[:, -1], *weeks),
    }


def activity():
    heart = pd.read_csv(DATA / "chf_activity.csv.gz")
    day, patient = heart.filter(like="min_").to_numpy(), pd.factorize(heart.id)[0]
    week = pd.read_csv(DATA / "nhanes_week_counts.csv.gz")
    counts, person = week.filter(like="min_").to_numpy(), pd.factorize(week.SEQN)[0]
    age = pd.read_csv(DATA / "nhanes_week_people.csv").set_index("SEQN").RIDAGEYR[week.SEQN]
    evening = day[:, 840:].mean(1)
    return {
        "activity after two o'clock": split(day[:, :840], evening, patient, patient % 3 > 0),
        "age from a day's activity": split(counts, age, person, person % 3 > 0),
    }


def others():
    meat, found = pd.read_csv(DATA / "tecator.csv"), {}
    for part in ("Protein", "Water"):
        found[f"{part.lower()} from a spectrum"] = split(
            meat.filter(like="x_"), meat[part], meat.index, meat.index % 4 > 0
        )
    hours, soon, person = glucose_windows("cgm_5_subject.csv", 24, 6)
    found["lowest glucose in half an hour"] = split(-hours, -soon.min(1), person, person % 3 > 0)
    flies = pd.read_csv(DATA / "medfly25_eggs.csv")
    eggs = flies.pivot(index="ID", columns="Days", values="nEggs").to_numpy()
    fly = np.arange(len(eggs))
    found["eggs in the next five days"] = split(eggs[:, :20], eggs[:, 20:].sum(1), fly, fly % 2 > 0)
    shares = pd.read_csv(DATA / "nhanes_occupation_time.csv.gz").filter(like="above_").to_numpy()
    row = np.arange(len(shares))
    found["vigorous from light activity"] = split(shares[:, :100], shares[:, -1], row, row % 3 > 0)
    return found


def later_tasks():
    """Tasks added later. They led only to the ceiling, and to the floor under the scale."""
    weather, found = pd.read_csv(DATA / "fort_collins_weather.csv"), {}

    def ahead(name, curve, response, days, summary):
        month, _, start = windows(curve, 30, days, 14)
        later = windows(response.fillna(0), 30, days, 14)[1]
        found[name] = split(month, summary(later, 1), start // 365, start < 365 * 70)

    ahead("snow next week", weather.MnT, weather.Snow, 7, np.sum)
    ahead("hot days next fortnight", weather.MxT, weather.MxT >= 85, 14, np.sum)
    ahead("frosts next fortnight", weather.MnT, weather.MnT <= 32, 14, np.sum)
    ahead("wettest day from temperature", weather.MxT, weather.Prec, 7, np.max)

    load = pd.read_csv(DATA / "victoria_electricity.csv.gz").demand
    week, day, start = windows(load, 336, 48, 48)
    found["peak demand from a week"] = split(week, day.max(1), start // 672, start < 48 * 730)
    today, day, start = windows(load, 48, 48, 48)
    found["total demand tomorrow"] = split(today, day.sum(1), start // 672, start >= 48 * 365)
    found["lowest demand tomorrow"] = split(today, -day.min(1), start // 672, start < 48 * 730)

    hours, later, person = glucose_windows("cgm_hall.csv", 48, 24)
    found["glucose time above 140"] = split(hours, (later > 140).mean(1), person, person % 3 != 1)

    week = pd.read_csv(DATA / "nhanes_week_counts.csv.gz")
    counts, person = week.filter(like="min_").to_numpy(), pd.factorize(week.SEQN)[0]
    (rows,) = np.nonzero(person[1:] == person[:-1])
    today, day, person = counts[rows], counts[rows + 1], person[rows]
    coarse, active = today.reshape(-1, 48, 30).mean(2), (day > 2020).sum(1)
    found["active minutes tomorrow"] = split(coarse, active, person, person % 3 > 0)
    found["counts tomorrow"] = split(today, day.sum(1), person, person % 3 != 1)

    heart = pd.read_csv(DATA / "chf_activity.csv.gz")
    day, patient = heart.filter(like="min_").to_numpy(), pd.factorize(heart.id)[0]
    coarse, evening = day[:, :1080].reshape(-1, 36, 30).mean(2), day[:, 1080:].mean(1)
    found["a patient's age"] = split(day, heart.age, patient, patient % 3 > 0)
    found["activity after six o'clock"] = split(coarse, evening, patient, patient % 3 != 1)
    return found
