-- One row: the store's id and its running totals.
CREATE TABLE store (
    id     TEXT NOT NULL,
    totals TEXT NOT NULL
) STRICT;

CREATE TABLE tasks (
    seq        INTEGER PRIMARY KEY,
    id         TEXT NOT NULL UNIQUE,
    context_id TEXT NOT NULL,
    caller     TEXT NOT NULL,
    state      TEXT NOT NULL,
    changed_us INTEGER NOT NULL,
    -- The runtime that is working on the task, if any.
    owner      TEXT,
    transcript TEXT,
    task       TEXT NOT NULL
) STRICT;
CREATE INDEX tasks_by_context ON tasks (context_id);
CREATE INDEX tasks_by_time ON tasks (changed_us, id);
CREATE INDEX tasks_by_caller ON tasks (caller, changed_us, id);
CREATE INDEX tasks_owned ON tasks (owner) WHERE owner IS NOT NULL;

-- The ledger.
CREATE TABLE calls (
    task_id        TEXT NOT NULL,
    number         INTEGER NOT NULL,
    opened_us      INTEGER NOT NULL,
    charged_tokens INTEGER NOT NULL,
    model          TEXT NOT NULL,
    spend          TEXT NOT NULL,
    PRIMARY KEY (task_id, number)
) STRICT, WITHOUT ROWID;

CREATE TABLE rollups (
    day            TEXT NOT NULL,
    model          TEXT NOT NULL,
    caller         TEXT NOT NULL,
    charged_tokens INTEGER NOT NULL,
    spend          TEXT NOT NULL,
    PRIMARY KEY (day, model, caller)
) STRICT, WITHOUT ROWID;
