-- A shared model's running calls. A row goes when its call is booked.
CREATE TABLE open_calls (
    id     TEXT PRIMARY KEY,
    owner  TEXT NOT NULL,
    caller TEXT NOT NULL,
    call   TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- At most one row: who may call a shared model, so that its pods can start with no controller.
CREATE TABLE directory (directory TEXT NOT NULL) STRICT;
