"""Reading traces back. Nothing here imports torch.

    files, jaeger  ->  jsonstream  ->  formats  ->  sources: each span once
        ->  trace              ->  waterfall, perfetto
        ->  report (summary, steps, stragglers, baseline)  ->  tables, page

Spans stream through: no stage holds a whole file, or every span as an object.
"""
