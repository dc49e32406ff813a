"""`tuner serve`, which runs a team's searches from a queue, and the client behind `--server`.

A request passes through `security` and `app` to `service`, which queues it in the database. `job_worker` takes it from
there and calls `tuner.api`. Whatever needs torch, or could crash, runs in a child process. `pages` builds what
a browser shows, from the scripts in `assets/`.
"""
