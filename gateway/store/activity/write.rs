//! Adds a tally to the tables, and takes out what retention has removed from the log.

use foldhash::HashMap;
use sqlx::AssertSqlSafe;

use super::tally::{Bucket, First, Tally, storable};
use super::{COUNT_COLUMNS, Ranking, Uncounted};
use crate::model::Counts;
use crate::store::log::{EXEMPT_ACTORS, Statement, insert_all};
use crate::store::{Connection, Dialect, Result, Store, holds};

/// An agent chooses its hosts. Beyond this many in one ranking, the rarest are counted together.
const MAX_NAMES: i64 = 1000;

async fn begin(store: &Store) -> Result<crate::store::Transaction> {
    let mut db = store.begin().await?;
    holds::lock(&mut db, store.dialect, "\nactivity").await?;
    Ok(db)
}

/// Gives how far each log is then counted. If another process got there first, it adds nothing.
pub(super) async fn commit(
    store: &Store,
    tally: Tally,
    steps: &[(Uncounted, i64)],
) -> Result<Vec<i64>> {
    let mut db = begin(store).await?;
    let mut stored = Vec::new();
    for (Uncounted { log, .. }, _) in steps {
        let query = sqlx::query_scalar("SELECT counted FROM logs WHERE id = $1").bind(log);
        stored.push(query.fetch_optional(&mut *db).await?.unwrap_or(i64::MAX));
    }
    if !steps.iter().map(|(log, _)| &log.counted).eq(&stored) {
        return Ok(stored);
    }
    add_counts(&mut db, store.dialect, &tally).await?;
    add_names(&mut db, store.dialect, &tally).await?;
    add_runs(&mut db, store.dialect, &tally).await?;
    add_holds(&mut db, store.dialect, &tally).await?;
    // Last, since the log's writer waits for this row.
    for (Uncounted { log, .. }, reached) in steps {
        let query = sqlx::query("UPDATE logs SET counted = $1 WHERE id = $2");
        query.bind(reached).bind(log).execute(&mut *db).await?;
    }
    db.commit().await?;
    Ok(steps.iter().map(|(_, reached)| *reached).collect())
}

/// How a new value of a column joins the stored one.
#[derive(Clone, Copy)]
enum Merge {
    Add,
    /// Of those that are not null.
    Least,
    Greatest,
    /// The stored one stays, if there is one.
    Keep,
    /// The one that came with the earlier value of this other column.
    WithEarlier(&'static str),
}

/// The two parts of an upsert that go around its values.
fn upsert(table: &str, key: &str, columns: &[(&[&str], Merge)]) -> (String, String) {
    let each = columns.iter().flat_map(|(names, merge)| names.iter().map(|name| (*name, *merge)));
    let set = |(name, merge)| {
        let (old, new) = (format!("{table}.{name}"), format!("excluded.{name}"));
        let new_if = |test| format!("CASE WHEN {test} THEN {new} ELSE {old} END");
        let value = match merge {
            Merge::Add => format!("{old} + {new}"),
            Merge::Least => new_if(format!("{old} IS NULL OR {new} < {old}")),
            Merge::Greatest => new_if(format!("{new} > {old}")),
            Merge::Keep => format!("coalesce({old}, {new})"),
            Merge::WithEarlier(time) => {
                new_if(format!("{table}.{time} IS NULL OR excluded.{time} < {table}.{time}"))
            }
        };
        format!("{name} = {value}")
    };
    let names = Vec::from_iter(each.clone().map(|(name, _)| name)).join(", ");
    let sets = Vec::from_iter(each.map(set)).join(", ");
    (format!("{table} ({key}, {names})"), format!("ON CONFLICT ({key}) DO UPDATE SET {sets}"))
}

fn bind_counts(query: Statement, counts: &Counts) -> Statement {
    let Counts { allowed, held, denied, blocked, tokens_in, tokens_out } = counts;
    query.bind(allowed).bind(held).bind(denied).bind(blocked).bind(tokens_in).bind(tokens_out)
}

fn bind_bucket(query: Statement, (span, since, agent): &Bucket) -> Statement {
    query.bind(span).bind(since).bind(agent)
}

fn record_of(first: &First) -> Option<String> {
    first.as_ref().map(|(_, id)| storable(&id.to_string()))
}

/// Replicas' logs are counted in any order. In this form, the earliest record is the least text.
fn with_time(first: &First) -> Option<String> {
    first.as_ref().map(|(time, id)| storable(&format!("{time:015} {id}")))
}

async fn add_counts(db: &mut Connection, dialect: Dialect, tally: &Tally) -> Result<()> {
    let (into, end) = upsert("counts", "span, since, agent", &[(&COUNT_COLUMNS, Merge::Add)]);
    insert_all(db, dialect, &into, &end, &tally.counts, |query, (bucket, counts)| {
        bind_counts(bind_bucket(query, bucket), counts)
    })
    .await
}

async fn add_names(db: &mut Connection, dialect: Dialect, tally: &Tally) -> Result<()> {
    let columns = [(&["count"][..], Merge::Add), (&["latest"], Merge::Greatest)];
    let (into, end) = upsert("rankings", "kind, span, since, agent, name", &columns);
    let key = |kind: Ranking, bucket, query: Statement| {
        bind_bucket(query.bind(<&str>::from(kind)), bucket)
    };
    insert_all(db, dialect, &into, &end, &tally.names, |query, ((kind, bucket, name), more)| {
        key(*kind, bucket, query).bind(name).bind(more.count).bind(more.latest)
    })
    .await?;

    let mut sizes = HashMap::<_, i64>::default();
    for (kind, bucket, _) in tally.names.keys() {
        if matches!(kind, Ranking::BlockedHost | Ranking::Used) {
            *sizes.entry((*kind, bucket)).or_default() += 1;
        }
    }
    // Looking each time would cost a statement for each agent. This looks about once in `MAX_NAMES` names.
    sizes.retain(|_, names| rand::random_range(0..MAX_NAMES) < *names);
    let own = "kind = $1 AND span = $2 AND since = $3 AND agent = $4";
    let rarest = format!(
        "DELETE FROM rankings WHERE {own} AND name IN (
             SELECT name FROM rankings WHERE {own} AND name <> ''
             ORDER BY count DESC LIMIT {} OFFSET {MAX_NAMES})
         RETURNING count, latest",
        i64::MAX
    );
    for (kind, bucket) in sizes.into_keys() {
        let delete = key(kind, bucket, sqlx::query(AssertSqlSafe(rarest.clone())));
        let (mut count, mut latest) = (0, 0);
        for row in delete.fetch_all(&mut *db).await? {
            count += sqlx::Row::try_get::<i64, _>(&row, 0)?;
            latest = sqlx::Row::try_get::<i64, _>(&row, 1)?.max(latest);
        }
        insert_all(db, dialect, &into, &end, (count != 0).then_some(count), |query, count| {
            key(kind, bucket, query).bind("").bind(count).bind(latest)
        })
        .await?;
    }
    Ok(())
}

async fn add_runs(db: &mut Connection, dialect: Dialect, tally: &Tally) -> Result<()> {
    let columns = [
        (&["began"][..], Merge::Least),
        (&["latest", "ended"], Merge::Greatest),
        (&COUNT_COLUMNS, Merge::Add),
        (&["start_record", "call_record", "prompt_record", "long_prompt_record"], Merge::Least),
    ];
    let (into, end) = upsert("runs", "agent, actor, person", &columns);
    insert_all(db, dialect, &into, &end, &tally.runs, |query, (subject, run)| {
        let names = [&subject.agent, &subject.actor, subject.person.as_deref().unwrap_or_default()];
        let query = names.map(storable).into_iter().fold(query, Statement::bind);
        let query =
            bind_counts(query.bind(run.began).bind(run.latest).bind(run.ended), &run.counts);
        let records = [&run.start, &run.call, &run.prompt, &run.long_prompt].map(with_time);
        records.into_iter().fold(query, Statement::bind)
    })
    .await
}

async fn add_holds(db: &mut Connection, dialect: Dialect, tally: &Tally) -> Result<()> {
    let columns = [
        (&["actor", "agent", "call_record", "opened"][..], Merge::Keep),
        (&["attempts"], Merge::Add),
        (&["decided", "approved"], Merge::WithEarlier("decided")),
        (&["resumed", "resume_micros"], Merge::WithEarlier("resumed")),
    ];
    let (into, end) = upsert("counted_holds", "id", &columns);
    insert_all(db, dialect, &into, &end, &tally.holds, |query, (id, hold)| {
        let query = query.bind(id).bind(&hold.actor).bind(&hold.agent);
        let query = query.bind(record_of(&hold.opened)).bind(hold.opened.as_ref().map(|it| it.0));
        let ((decided, approved), (resumed, micros)) = (hold.decided.unzip(), hold.resumed.unzip());
        let query = query.bind(hold.attempts).bind(decided).bind(approved.map(i64::from));
        query.bind(resumed).bind(micros)
    })
    .await?;
    let (into, end) = ("related (kind, about, time, log, seq)", "ON CONFLICT DO NOTHING");
    insert_all(db, dialect, into, end, &tally.related, |query, (kind, about, time, id)| {
        let query = query.bind(<&str>::from(kind)).bind(about).bind(time);
        query.bind(storable(&id.log)).bind(id.seq.cast_signed())
    })
    .await
}

/// Names must not outlast the records that they came from.
pub async fn forget_before(store: &Store, before: i64) -> Result<()> {
    let kept_holds = "(SELECT id FROM counted_holds)";
    let deletes = [
        "counts WHERE since + span <= $1".into(),
        // What an agent under a legal hold has used is not to be shown as never used.
        format!(
            "rankings WHERE latest < $1 AND NOT (span = 0 AND EXISTS (
                 SELECT 1 FROM runs WHERE runs.agent = rankings.agent AND actor IN {EXEMPT_ACTORS}
                 AND (kind <> 'person' OR person = name)))"
        ),
        format!("runs WHERE latest < $1 AND actor NOT IN {EXEMPT_ACTORS}"),
        format!("counted_holds WHERE coalesce(opened, 0) < $1 AND actor NOT IN {EXEMPT_ACTORS}"),
        format!("related WHERE time < $1 AND kind = 'hold' AND about NOT IN {kept_holds}"),
        format!("related WHERE time < $1 AND kind <> 'hold' AND about NOT IN {EXEMPT_ACTORS}"),
    ];
    let mut db = begin(store).await?;
    for rest in deletes {
        let delete = sqlx::query(AssertSqlSafe(format!("DELETE FROM {rest}")));
        delete.bind(before).execute(&mut *db).await?;
    }
    Ok(db.commit().await?)
}
