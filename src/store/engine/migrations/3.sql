-- Large tool results. `head` is all of a result but its text, and `body` is the text, in Zstandard.
CREATE TABLE results (
    seq     INTEGER PRIMARY KEY,
    task_id TEXT NOT NULL,
    head    TEXT NOT NULL,
    body    BLOB NOT NULL
) STRICT;
CREATE INDEX results_by_task ON results (task_id);

-- How many crashes the task was running at. NULL if its checkpoints are not enough to go on from.
ALTER TABLE tasks ADD COLUMN crashes INTEGER;
-- What an unfinished task has spent so far.
ALTER TABLE tasks ADD COLUMN spent TEXT;
-- The least that the transcript takes of a model's window, and that its large results add.
ALTER TABLE tasks ADD COLUMN said_tokens INTEGER;
ALTER TABLE tasks ADD COLUMN result_tokens INTEGER;

-- A replica's changes that the books do not have yet, and the most that they add to any cap's use.
-- NULL for a replica that changes the books itself.
ALTER TABLE leases ADD COLUMN unposted TEXT;
ALTER TABLE leases ADD COLUMN unposted_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE leases ADD COLUMN unposted_micros INTEGER NOT NULL DEFAULT 0;
