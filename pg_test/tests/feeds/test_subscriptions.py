"""Subscriptions, on Google's fake of Pub/Sub."""

import pytest
from support import add, assert_in_step, workers
from support.choosing import acting_as, everything_shown, refusal
from support.faults import switch_to
from support.feeds import gone, reasons, retry, rows, up
from support.manual import skipped_examples

from events import run
from harness import processes
from harness.installation import major
from harness.pubsub import full_name
from harness.wait import until


def checked(stack):
    return stack.sql("SELECT status, detail, fix FROM bq_cdc.check() WHERE name = 'subscriptions'")


def test_events_go_from_the_fake_itself_to_the_mirror(topics):
    stack = topics.stack
    stack.sidecar.stop()
    stack.sidecar.start(f"--pubsub-endpoint={topics.pubsub.url}")
    add(stack, "t")
    assert checked(stack) == []
    topics.subscribe()
    topics.publish(
        up(1, 2, v="new"),
        up(1, 1, v="old"),
        [up(2, 1), gone(2, 2), up(3, 1, v="é")],
        b"{",
        b"\xff",
        b"",
        b'{"id": 4, "v": "\\u0000"}',
    )
    counted = "SELECT applied + skipped, rejected FROM bq_cdc.subscriptions"
    until(lambda: stack.sql(counted) == [(5, 4)], "the events to be counted")
    assert rows(stack) == [(1, "new"), (3, "é")]
    assert_in_step(stack, "t")
    assert {event for (event,) in stack.sql("SELECT event FROM bq_cdc.rejected_events")} >= {"{", "\\xff", ""}
    assert retry(stack) == (0, 0, 4)
    assert [status for status, _, _ in checked(stack)] == ["ok"]
    assert stack.sql("SELECT table_name, subscription, state FROM bq_cdc.subscriptions") == [
        ("t", full_name("to-t"), "pulling")
    ]
    stack.sql("SELECT bq_cdc.unsubscribe('t')")
    until(lambda: not workers(stack, "subscriber"), "the subscriber to leave")


def test_the_manuals_example_runs(topics):
    example, _ = skipped_examples("sources.md")
    subscribe, watch, unsubscribe = example.splitlines()
    topics.stack.sql("CREATE TABLE stock (sku text PRIMARY KEY)")
    add(topics.stack, "stock")
    topics.pubsub.create("stock-changes")
    topics.pubsub.publish("stock-changes", [b'{"sku": "pen", "_sequence_number": 1}'])
    name = full_name("stock-changes")
    topics.stack.sql(subscribe.replace("projects/acme/subscriptions/stock-changes", name))
    until(lambda: topics.stack.sql(watch) == [(name, "pulling", 1, 0, None)], "the event to be applied")
    topics.stack.sql(unsubscribe)
    assert topics.stack.sql(watch) == []


def test_a_short_random_run():
    tally = run.run(seed=1, count=5000, kills=5)
    assert tally["lost acknowledgements"] and tally["repeated deliveries"] and tally["calls with a token"]


def test_events_without_a_number_go_by_when_they_were_published_and_apply_once(topics):
    topics.proxy.shuffles, topics.proxy.repeats, topics.proxy.lost_acks = True, 0.5, 0.5
    topics.stack.sql("""
        CREATE TABLE seen (n serial, v int);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO seen (v) VALUES (NEW.v::int); RETURN NEW; END';
        CREATE TRIGGER note AFTER INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION note()""")
    topics.subscribe()
    topics.publish(*[up(1, v=str(n)) for n in range(300)], up(2, colour="red"))
    topics.acknowledged(301)
    seen = [v for _, v in rows(topics.stack, "seen")]
    assert seen == sorted(set(seen)) and seen[-1] == 299 and len(reasons(topics.stack)) == 1


def test_a_stuck_table_keeps_its_leases_and_little_memory_and_stops_no_other(make_topics):
    topics = make_topics(sidecar_args=["--memory-mb=4"])
    stack, record = topics.stack, topics.record()
    stack.sql("CREATE TABLE other (LIKE t INCLUDING ALL)")
    topics.subscribe(lease=10)
    topics.subscribe("other")
    topics.state("pulling")
    with stack.pg.connect() as locker:
        locker.execute("BEGIN; LOCK t")
        topics.publish(*[up(n, 1, v="x" * 10_000) for n in range(300)])
        topics.state("error", "locked the table")
        topics.publish(up(1, 1), table="other")
        topics.acknowledged(1, "other")
        until(lambda: set(record.extended) == set(record.outstanding), "every lease to be extended")
        assert not record.acknowledged and 0 < sum(record.outstanding.values()) < 1 << 20
        assert "locked the table" in stack.status()["last_error"]
    topics.acknowledged(300)
    topics.state("pulling")
    assert stack.value("SELECT count(*) FROM t") == 300

    # Pub/Sub ends streams by itself, and a message may be larger than the budget's share.
    streams = record.streams
    topics.proxy.end_streams()
    topics.publish(up(0, 2, v="y" * 3_000_000))
    topics.acknowledged(301)
    assert record.streams == streams + 1 and "unable to fulfill" not in stack.sidecar.log()


@pytest.mark.parametrize("setting", ["synchronous_standby_names", "synchronized_standby_slots"])
def test_nothing_is_acknowledged_before_the_standby_has_it(topics, setting):
    if setting == "synchronized_standby_slots" and major() < 17:
        pytest.skip("that setting came with Postgres 17")
    stack = topics.stack
    stack.sql("SELECT pg_create_physical_replication_slot('standby', true)")
    standby = stack.clone(standby=True)
    standby.configure(primary_slot_name="standby", cluster_name="standby")
    topics.subscribe()
    topics.state("pulling")
    stack.pg.configure(**{setting: "standby"})
    topics.publish(up(1, 1))
    until(lambda: topics.record().extended, "the lease to be extended")
    if setting == "synchronous_standby_names":
        # That ends a commit's wait with only a warning.
        stack.sql("SELECT pg_cancel_backend(%s)", workers(stack, "subscriber"))
        waits = "SELECT FROM bq_cdc.problems WHERE problem LIKE '%its worker has not answered%'"
        until(lambda: stack.sql(waits), "the wait to show")
    assert not topics.record().acknowledged
    standby.start()
    topics.acknowledged(1)


def test_a_paused_database_and_a_clone_pull_nothing(topics):
    stack, record = topics.stack, topics.record()
    topics.subscribe()
    topics.state("pulling")
    for target in ("", "'t'"):
        stack.sql(f"SELECT bq_cdc.pause({target})")
        topics.state("paused")
        until(lambda: not record.open_streams and not workers(stack, "subscriber"), "the stream to close")
        assert "it is paused" in stack.value("SELECT problem FROM bq_cdc.problems")
        stack.sql(f"SELECT bq_cdc.resume({target})")
        until(lambda: record.open_streams, "a new stream")

    clone = stack.clone()
    stack.pg.stop()
    until(lambda: not record.open_streams, "the stream to close")
    streams = record.streams
    topics.publish(up(1, 1))
    clone.start()
    switch_to(stack, clone)
    topics.state("paused")
    assert "copy of the database" in refusal(stack, "SELECT bq_cdc.subscribe('t', 'another')")[1]
    stack.sql("SELECT bq_cdc.resume(); CREATE TABLE own (LIKE t INCLUDING ALL)")
    assert "belongs to the original" in refusal(stack, "SELECT bq_cdc.subscribe('t', 'to-t')")[1]
    topics.subscribe("own")
    topics.state("pulling", table="own")
    assert (record.streams, rows(stack)) == (streams, [])
    assert "belongs to the original" in stack.value("SELECT problem FROM bq_cdc.problems")
    stack.sql("SELECT bq_cdc.take_over('t')")
    topics.acknowledged(1)
    assert rows(stack) == [(1, None)]


def test_what_is_wrong_with_a_subscription_is_named_and_nothing_is_lost(topics):
    stack = topics.stack
    stack.sql(
        "CREATE TABLE other (LIKE t INCLUDING ALL); CREATE UNLOGGED TABLE fleeting (LIKE t INCLUDING ALL)"
    )
    stack.sql("SELECT bq_cdc.subscribe('t', E' to-t\\r\\n')")
    for call, words in {
        "subscribe('t', 'projects/p/topics/orders')": "A topic will not do",
        f"subscribe('other', '{full_name('to-t')}')": "goes to table public.t already",
        "subscribe('fleeting', 'another')": "unlogged",
        "unsubscribe('other')": "no such subscription",
        "unsubscribe()": "neither",
    }.items():
        assert words in refusal(stack, f"SELECT bq_cdc.{call}")[1]
    topics.state("error", "NotFound")
    topics.proxy.denies = True
    topics.pubsub.create("to-t")
    topics.publish(up(1, 5))
    topics.state("error", "not authorized")
    ((status, detail, fix),) = checked(stack)
    assert (
        status == "error"
        and "pubsub.subscriptions.consume" in detail
        and "--role=roles/pubsub.subscriber" in fix
    )
    assert stack.sql("SELECT hint FROM bq_cdc.problems") == [(fix,)]
    topics.proxy.denies = False
    topics.acknowledged(1)

    stack.sidecar.kill()
    topics.state("error", "sidecar")
    stack.sidecar.start()
    stack.sql(
        "CREATE TABLE next (LIKE t INCLUDING ALL); INSERT INTO next TABLE t; ALTER TABLE t RENAME TO old"
    )
    topics.state("error", "no table has its name")
    topics.publish(up(1, 4, v="late"), up(2, 1))
    stack.sql("CREATE ROLE stranger; ALTER TABLE next OWNER TO stranger; ALTER TABLE next RENAME TO t")
    topics.state("error", "another owner")
    stack.sql("ALTER TABLE t OWNER TO CURRENT_USER")
    topics.acknowledged(3)
    assert (rows(stack), rows(stack, "old")) == ([(1, None), (2, None)], [(1, None)])

    stack.sql("DROP EXTENSION bq_cdc")
    until(lambda: not workers(stack, "subscriber"), "the subscriber to leave")
    until(lambda: not topics.record().open_streams, "the stream to close")


def test_the_worker_has_the_subscribers_rights_and_lends_no_superusers(topics):
    stack = topics.stack
    stack.sql("""
        CREATE ROLE ann; CREATE ROLE bob; SELECT bq_cdc.grant_admin('ann'), bq_cdc.grant_admin('bob');
        GRANT CREATE ON SCHEMA public TO bob; CREATE TABLE seen (t name, who name); GRANT ALL ON seen TO PUBLIC;
        CREATE TABLE lent (LIKE t INCLUDING ALL);
        SET ROLE bob; CREATE TABLE his (id int PRIMARY KEY, v text DEFAULT current_user);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            IF NEW.v = 'reset' THEN RESET ROLE; END IF;
            IF NEW.v = 'SECRET' THEN RAISE insufficient_privilege USING MESSAGE = 'permission denied for ' || NEW.v; END IF;
            INSERT INTO seen VALUES (TG_TABLE_NAME, current_user); SET search_path = nowhere; RETURN NEW; END$$;
        RESET ROLE""")
    for table in ("t", "his", "lent"):
        stack.sql(
            f"CREATE CONSTRAINT TRIGGER note AFTER INSERT ON {table} INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()"
        )
    with acting_as(stack, "ann"):
        assert (
            "lacks SELECT, INSERT, UPDATE, DELETE"
            in refusal(stack, "SELECT bq_cdc.subscribe('t', 'to-t')")[1]
        )
    stack.sql("GRANT ALL ON t TO ann")
    with acting_as(stack, "ann"):
        topics.subscribe()
    for table in ("his", "lent"):
        topics.subscribe(table)
    for table in ("t", "his", "lent"):
        topics.publish(up(1, 1), table=table)
        topics.acknowledged(1, table)
    assert (rows(stack, "seen"), rows(stack, "his")) == (
        [("his", "bob"), ("lent", "bob"), ("t", "ann")],
        [(1, "bob")],
    )
    with acting_as(stack, "bob"):
        for call in ("unsubscribe('t')", "pause()", "subscribe('his', 'to-t')"):
            assert "permission denied for subscription" in refusal(stack, f"SELECT bq_cdc.{call}")[1]

    topics.publish(up(2, 1, v="reset"), table="his")
    topics.publish(up(2, 1, v="SECRET"), table="lent")
    stack.sql("REVOKE DELETE ON t FROM ann")
    topics.state("error", "role ann lacks DELETE")
    topics.publish(gone(1, 2))
    for table in ("his", "lent"):
        topics.state("error", "failed with insufficient_privilege", table)
    assert "SECRET" not in everything_shown(stack) and len(rows(stack, "seen")) == 3
    assert any("failed with" in detail for _, detail, _ in checked(stack))
    stack.sql(
        "REVOKE ALL ON seen FROM PUBLIC; GRANT ALL ON seen TO ann; CREATE TABLE more (LIKE t INCLUDING ALL)"
    )
    stack.sql("CREATE TRIGGER note AFTER INSERT ON more FOR EACH ROW EXECUTE FUNCTION note()")
    topics.subscribe("more")
    topics.publish(up(1, 1), table="more")
    topics.state("error", "permission denied for table seen", "more")

    stack.sql("ALTER TABLE his OWNER TO ann, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    assert "applies to role ann" in refusal(stack, "SELECT bq_cdc.subscribe('his', 'another')")[1]
    with acting_as(stack, "bob"):
        assert "permission denied for subscription" in refusal(stack, "SELECT bq_cdc.unsubscribe('his')")[1]
    (worker,) = workers(stack, "subscriber")
    stack.sql("GRANT DELETE ON t TO ann")
    topics.acknowledged(2)
    assert rows(stack) == [] and processes.alive(worker)


def test_a_large_message_takes_several_transactions_and_is_acknowledged_after_the_last(topics):
    topics.subscribe()
    topics.publish(up(-1), [up(n) for n in range(25_000)], up(-2))
    topics.acknowledged(3)
    assert topics.stack.sql("SELECT count(*), count(DISTINCT xmin::text) > 2 FROM t") == [(25_002, True)]
    assert topics.stack.sql("SELECT applied, skipped FROM bq_cdc.subscriptions") == [(25_002, 0)]


def test_the_databases_of_a_sidecar_share_its_room_for_messages_and_no_subscription(make_topics):
    topics = make_topics(sidecar_args=["--memory-mb=4"])
    stack = topics.stack
    stack.sql("CREATE DATABASE other")
    topics.subscribe()
    topics.state("pulling")
    with stack.pg.connect("other") as other, stack.pg.connect() as locker:
        other.execute("CREATE EXTENSION bq_cdc; CREATE TABLE t (id int PRIMARY KEY)")
        other.execute("SELECT bq_cdc.set_destination(%s, 'other')", [stack.bq.project])
        other.execute("SELECT bq_cdc.subscribe('t', 'to-t')")
        # Either may lose it, since both streams are opened anew with half the room.
        error = "SELECT FROM bq_cdc.subscriptions WHERE last_error LIKE 'another database pulls it%'"
        until(lambda: stack.sql(error) or other.execute(error).fetchall(), "one to be refused")
        other.execute("BEGIN; LOCK t")
        locker.execute("BEGIN; LOCK t")
        topics.publish(*[up(n, 1, v="x" * 10_000) for n in range(100)])
        until(lambda: topics.record().extended, "the leases to be extended")
        assert topics.record().open_streams == 1 and sum(topics.record().outstanding.values()) < 300_000
