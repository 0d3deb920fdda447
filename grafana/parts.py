"""What the dashboards are made of: a few kinds of panel, and the queries that they share."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
RATIO = "percentunit"
GPU_HOURS = "suffix: GPU-h"
_KEPT = "${__url_time_range}&${datasource:queryparam}"
LINKS = {
    "job_id": ("This job", f"/d/underrun-job?{_KEPT}&var-job_id=${{__value.text}}"),
    "instance": ("This node", f"/d/underrun-node?{_KEPT}&var-instance=${{__value.text}}"),
}
LABELS = {
    "job_id": "Job",
    "instance": "Node",
    "gpu": "GPU",
    "uuid": "UUID",
    "job_namespace": "Namespace",
    "alertname": "Alert",
    "driver_version": "Driver",
}
"""Column titles, where a capital letter is not enough."""


class Column(NamedTuple):
    title: str
    query: str
    unit: str = "short"
    link: tuple[str, str] | None = None


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def hours(series: str, by: str) -> str:
    return f"sum by ({by}) (increase({series}[$__range])) / 3600"


def utilization(selector: str, by: str) -> str:
    busy, observed = (f"underrun_gpu_{kind}_seconds_total" for kind in ("busy", "observed"))
    return f"sum by ({by}) ({rate(busy + selector)}) / sum by ({by}) ({rate(observed + selector)})"


def owners(selector: str = "") -> str:
    """One series for each job of the time range, ended or not."""
    labels = "job_id, kind, user, account, job_namespace, workload"
    seen = f"last_over_time(underrun_job_info{selector}[$__range])"
    return f"topk by (job_id) (1, group by ({labels}) ({seen}))"


def by_cause(function: str, window: str, selector: str = "", by: str = "") -> str:
    """Idle time by cause. What no verdict explains is a cause too, so that the parts add up."""
    idle, explained = (
        f"{function}(underrun_job_gpu_{kind}_seconds_total{selector}[{window}])"
        for kind in ("idle", "explained_idle")
    )
    rest = f"{idle} - ignoring (cause) sum without (cause) ({explained}) or {idle}"
    unexplained = f'label_replace(clamp_min({rest}, 0), "cause", "no verdict", "", "")'
    return f"sum by ({by and by + ', '}cause) ({explained} or {unexplained})"


def page(uid: str, title: str, question: str, since: str, *variables) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("underrun").type(model.DashboardLinkType.DASHBOARDS)
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    return (
        dashboard.Dashboard(f"underrun / {title}")
        .uid(uid)
        .description(question)
        .tags(["underrun"])
        .time(f"now-{since}", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.tags(["underrun"]).keep_time(True).include_vars(True))
        .variables([source, *variables])
    )


def choice(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(LABELS[label])
        .datasource(DATASOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def scheme() -> dashboard.CustomVariable:
    return (
        dashboard.CustomVariable("scheme")
        .label("Reports over")
        .description("Choose https if the daemons use TLS.")
        .values("http,https")
        .current(model.VariableOption(selected=True, text="http", value="http"))
    )


def number(title: str, meaning: str, unit: str, query: str, span: int = 4) -> stat.Panel:
    return (
        _panel(stat.Panel(), title, meaning, unit, span, 4)
        .with_target(_query(0, query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .color_mode(options.BigValueColorMode.NONE)
    )


def bars(title: str, meaning: str, label: str, query: str) -> bargauge.Panel:
    color = dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("orange")
    return (
        _panel(bargauge.Panel(), title, meaning, GPU_HOURS, 8, 8)
        .with_target(_query(0, f"sort_desc({query})").instant())
        # Unlike a legend, this names a bar that is alone too.
        .display_name(f"${{__field.labels.{label}}}")
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .orientation(options.VizOrientation.HORIZONTAL)
        .color_scheme(color)
        .min(0)
    )


def graph(
    title: str, meaning: str, unit: str, queries: Mapping[str, str], stacked: bool = False
) -> timeseries.Panel:
    """`queries` are by their legends."""
    panel = _panel(timeseries.Panel(), title, meaning, unit, 8, 8).min(0)
    for index, (legend, query) in enumerate(queries.items()):
        panel.with_target(_query(index, query).range().legend_format(legend))
    if unit == RATIO:
        panel.axis_soft_max(1)
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(50)
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    return panel.legend(legend.display_mode(options.LegendDisplayMode.LIST))


def listing(
    title: str, meaning: str, labels: str, *columns: Column, span: int = 12, height: int = 8
) -> table.Panel:
    """Rows are matched by the labels that all queries share, and sorted by the first column.

    A column with no title is there for its labels alone.
    """
    panel = _panel(table.Panel(), title, meaning, "none", span, height).filterable(True)
    # Grafana names a value after its query only when there are several.
    values = [f"Value #{_name(i)}" if len(columns) > 1 else "Value" for i in range(len(columns))]
    shown = labels.split()
    for label in shown:
        name = LABELS.get(label, label.capitalize())
        panel.override_by_name(label, _field(name, "string", LINKS.get(label)))
    for index, (value, column) in enumerate(zip(values, columns, strict=True)):
        panel.with_target(_query(index, column.query).instant().format(PromQueryFormat.TABLE))
        if column.title:
            shown.append(value)
            panel.override_by_name(value, _field(column.title, column.unit, column.link))
    steps = {
        "merge": {},
        "filterFieldsByName": {"include": {"names": shown}},
        "organize": {"indexByName": {name: index for index, name in enumerate(shown)}},
    }
    for step, settings in steps.items():
        panel.with_transformation(model.DataTransformerConfig(id_val=step, options=settings))
    if columns[0].title:
        panel.sort_by([common.TableSortByFieldState().display_name(columns[0].title).desc(True)])
    return panel


def fill(board: dashboard.Dashboard, rows: Mapping[str, Iterable]) -> model.Dashboard:
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    built.links[0].placement = None  # The SDK's default hides the links in a menu.
    for index, panel in enumerate(built.panels, start=1):
        panel.id_val = index
    return built


def _panel(builder, title: str, meaning: str, unit: str, span: int, height: int):
    described = builder.title(title).description(meaning).unit(unit)
    return described.datasource(DATASOURCE).span(span).height(height)


def _name(index: int) -> str:
    return chr(ord("A") + index)


def _query(index: int, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(_name(index)).datasource(DATASOURCE).expr(query)


def _field(title: str, unit: str, link: tuple[str, str] | None) -> list[model.DynamicConfigValue]:
    settings: dict[str, object] = {"displayName": title, "unit": unit}
    if link:
        settings["links"] = [{"title": link[0], "url": link[1]}]
    return [model.DynamicConfigValue(id_val=key, value=value) for key, value in settings.items()]
