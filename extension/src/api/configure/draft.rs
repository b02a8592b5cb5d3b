//! Checks options against a table, and says what would become of it. It changes nothing.

use bq_cdc_protocol::limits;
use bq_cdc_protocol::schema::{Column, TABLEOID};
use bq_cdc_spec::change::Request;
use bq_cdc_spec::inherit::{self, Inheritance, Keys};
use bq_cdc_spec::polling::{Doubt, Facts};
use bq_cdc_spec::{Bound, Capture, Error, Spec, Treatment, WriteMode, placement};
use serde::Deserialize;
use serde_json::json;

use super::session::Notice;
use super::subject::Subject;
use crate::pg::{filter, role};
use crate::source::describe::{self, Table};
use crate::source::filter::unusable;
use crate::source::keys::OR_A_HISTORY;
use crate::source::refusal::Refusal;
use crate::source::selection;
use crate::store::configuration::{self, Entry};
use crate::store::options::{Filter, Options};

const NOT_SUPPORTED: &str = "0A000";
const TOO_MANY_COLUMNS: &str = "54011";

/// Options on their way to being checked. They name columns as Postgres stores them.
pub struct Wish {
    pub spec: Spec,
    /// The filter for Postgres to read. `None` if the table keeps the one that it has, or has none.
    pub new_filter: Option<inherit::Filter>,
    /// Where what it has inherited comes from.
    pub inherited: Vec<String>,
}

impl Wish {
    /// `given` is the part of `spec` that the caller has given.
    pub fn new(spec: Spec, given: &Spec, caller: u32) -> Self {
        let own = |text: &str| inherit::Filter {
            text: text.into(),
            spelled: text.into(),
            author: caller,
            keys: Keys::Unasked,
        };
        Self { new_filter: given.filter().map(own), spec, inherited: Vec::new() }
    }

    /// Hides what these hide, except what `given` names. Their filters count if the table has none.
    pub fn inherit(&mut self, subject: &Subject, given: &Spec, inheritances: &[Inheritance]) {
        let given = Spec { reveal: self.spec.reveal.clone(), ..given.clone() };
        let (columns, takes_filter) = (subject.columns(), self.spec.row_filter.is_none());
        for inheritance in inheritances {
            let before = self.spec.clone().tidy();
            inheritance.pass_on(&mut self.spec, &given, &columns);
            self.spec = std::mem::take(&mut self.spec).tidy();
            if self.spec != before || takes_filter && inheritance.filter.is_some() {
                self.inherited.push(inheritance.from.clone());
            }
        }
        if takes_filter {
            self.new_filter = inherit::joined_filter(inheritances, role::lesser);
            self.spec.row_filter = self.new_filter.as_ref().map(|filter| filter.text.clone());
        }
    }
}

pub struct Draft {
    /// With every default filled in.
    pub spec: Spec,
    pub options: Options,
    pub columns: Vec<Column>,
    pub key: Vec<i16>,
    /// See [`configuration::Storing::settled`].
    pub settled: Vec<(u32, usize)>,
    /// Why it cannot be replicated, though it can be described.
    pub keyless: Option<Error>,
    pub warnings: Vec<Notice>,
    /// For a source whose way of being read is new.
    pub polling_notices: Vec<Notice>,
}

impl Draft {
    /// `base` has the table's present options, if any, and the role that is to read it.
    pub fn new(subject: &Subject, base: &Options, wish: &Wish, request: &Request) -> Result<Self, Error> {
        let mut spec = wish.spec.clone();
        spec.bq_name.get_or_insert_with(|| subject.usual_bq_name());
        spec.check()?;
        spec = spec.with_defaults();
        let table =
            if spec.is_polled() { Table::open_polled(subject.oid()) } else { Table::open(subject.oid()) }?;
        let polling_notices =
            if spec.is_polled() { complete_polling(subject, &mut spec)? } else { Vec::new() };

        let mut bound = base.table.with(&spec, |treatment, name| request.forgets(treatment, name));
        let mut filter = base.filter.clone().filter(|_| bound.spec.filter.is_some());
        if let Some(new) = &wish.new_filter {
            let (expression, columns) =
                filter::normalize(&new.spelled, &subject.relation, new.author).map_err(unusable)?;
            bound.set_filter(expression.clone(), &columns);
            filter = Some(Filter { expression, columns, author: new.author, id: 0, objects: Vec::new() });
        }
        let hidden = bound.hidden();
        spec.check_columns(&subject.shape, |name| hidden.get(name).copied().unwrap_or(Treatment::Clear))?;
        let mut attached = subject.attached();
        let settled = attached
            .iter()
            .filter(|part| !part.unsettled.is_empty() || part.is_left_out)
            .map(|part| (part.relation, part.times))
            .collect();
        attached.iter_mut().for_each(|part| (part.unsettled, part.is_left_out) = (Vec::new(), false));
        let options = Options { table: bound, filter, attached, ..base.clone() };
        selection::check_options(&table, &options)?;

        let warnings =
            table.warnings(&options).into_iter().map(|found| Notice::warning(found.message).hint(found.hint));
        let mut warnings: Vec<_> = warnings.collect();
        if spec.partition_by.is_some() && spec.mode() == WriteMode::CurrentState {
            let limits = "BigQuery allows a table 10,000 partitions at most";
            let hint = "An hourly one that would pass that is copied again by day. Queries skip partitions only with max_staleness.";
            warnings.insert(0, Notice::warning(limits.into()).hint(hint));
        }
        if let Some(retain) = request.given.retain.filter(|retain| retain.0 < 86_400.0) {
            let notice =
                Notice::warning(format!("every version that ended more than {retain} ago will be deleted"));
            warnings
                .push(notice.hint("A number without a unit means seconds. For example: retain => '90 days'"));
        }
        let (key, keyless) = match table.keys().key(&options) {
            Ok(key) if spec.has_soft_deletes() && key.contains(&TABLEOID) => {
                let detail = "deletes => 'soft' needs a key that is unique in the whole table, with its partitions or children.";
                (key, Some(Error::new(NOT_SUPPORTED, detail, "Find its deleted rows in <name>_versions.")))
            }
            Ok(key) => (key, None),
            Err(refusal) => (Vec::new(), lacks_key(subject, &spec, refusal)),
        };
        let columns = describe::columns(&table.root, &options);
        Ok(Self { spec, options, columns, key, settled, keyless, warnings, polling_notices })
    }

    /// Refuses it unless it has the key and the names that it needs, and is within BigQuery's limits. It takes those of `replaced`.
    pub fn check(&self, subject: &Subject, replaced: &[&Entry]) -> Result<(), Error> {
        self.keyless.clone().map_or(Ok(()), Err)?;
        // A table that has grown past the limit can still be altered, and be followed to its successor.
        let is_new = replaced.iter().all(|entry| entry.place.is_none());
        let excess = limits::history_excess(&self.columns, !self.key.is_empty());
        if let Some(excess) = excess.filter(|_| is_new && self.spec.mode() == WriteMode::AppendOnly) {
            return Err(Error::new(
                TOO_MANY_COLUMNS,
                format!("Its history would have {excess}."),
                limits::FEWER_COLUMNS,
            ));
        }
        let ids: Vec<_> = replaced.iter().map(|entry| entry.id).collect();
        let Some(detail) = clash(&self.spec, &ids) else { return Ok(()) };
        let hint =
            match replaced.iter().any(|entry| entry.relation() == subject.oid() && entry.place.is_some()) {
                true => "Give another bq_name or dataset.".into(),
                false => {
                    let bq_name = self.spec.bq_name.as_ref().map(|name| name.replace("__g", "_g") + "_2");
                    format!("Run: {}", Spec { bq_name, ..self.spec.clone() }.call("add_table", &subject.name))
                }
            };
        Err(Error::new(Error::DUPLICATE_OBJECT, detail, hint))
    }
}

/// `None` if these options need no key.
fn lacks_key(subject: &Subject, spec: &Spec, mut refusal: Refusal) -> Option<Error> {
    if spec.mode() == WriteMode::CurrentState {
        if refusal.hint.ends_with(OR_A_HISTORY) {
            let history = Spec { max_staleness: None, partition_by: None, cluster_by: None, ..spec.clone() };
            let history = Spec { write_mode: Some(WriteMode::AppendOnly), ..history };
            refusal.hint = format!(
                "{}: {}",
                refusal.hint.trim_end_matches('.'),
                history.call("add_table", &subject.name)
            );
        }
        return Some(refusal.into());
    }
    if spec.has_soft_deletes() {
        let detail =
            "deletes => 'soft' needs a key that is not deferrable and that the replica identity covers.";
        let hint = "Give the table such a key, or find its deleted rows in <name>_versions.";
        return Some(Error::new(refusal.sqlstate, detail, hint));
    }
    (spec.compact_every.is_some() || spec.partition_by.is_some() || spec.cluster_by.is_some()).then(|| {
        let detail = "compact_every, partition_by and cluster_by are for a history's compacted table, \
                      which needs a key that is not deferrable and that the replica identity covers.";
        Error::new(refusal.sqlstate, detail, "Give the table such a key, or leave these options out.")
    })
}

pub fn polling_facts(subject: &Subject) -> Facts {
    configuration::read("_polling_facts", &subject.oid())
}

fn complete_polling(subject: &Subject, spec: &mut Spec) -> Result<Vec<Notice>, Error> {
    let facts = polling_facts(subject);
    let doubt = facts.complete(spec)?;
    let (Capture::Poll, Some(cursor), Some(every), Some(reconcile_every)) =
        (spec.capture(), &spec.cursor_column, spec.every, spec.reconcile_every)
    else {
        return Ok(Vec::new());
    };
    let (table, cursor) = (&subject.name, &cursor.0);
    let warning = doubt.map(|doubt| match doubt {
        Doubt::DoesNotMove => Notice::warning(format!("cursor column \"{cursor}\" of \"{table}\" does not seem to move on UPDATE"))
            .detail("An update that leaves the column as it is arrives only with the next reconciliation.")
            .hint(facts.instead()),
        Doubt::NoTrigger => Notice::warning(format!("no trigger moves cursor column \"{cursor}\" of \"{table}\" on UPDATE"))
            .detail("An update that leaves the column as it is arrives only with the next reconciliation. A default applies only to INSERT.")
            .hint("Set it in a BEFORE UPDATE trigger, unless every statement of the application sets it."),
    });
    let deletes = Notice::new(format!(
        "no cursor finds deletes: a row that leaves \"{table}\" leaves BigQuery at the next reconciliation"
    ))
    .detail(format!("It is read every {every}, and compared with BigQuery every {reconcile_every}."))
    .hint("To have deletes sooner, give a shorter reconcile_every, or use capture => 'full'.");
    let late = spec.has_late_deletes().then(|| late_deletes(table));
    Ok(warning.into_iter().chain([deletes]).chain(late).collect())
}

fn late_deletes(table: &str) -> Notice {
    Notice::warning(format!("a row of \"{table}\" that stops passing its filter stays in BigQuery until the next reconciliation"))
        .detail("To delete it sooner, bq_cdc would have to send the key of every new or changed row that fails the filter.")
        .hint("If those keys may leave Postgres, as with soft deletes, call bq_cdc.alter_table with send_filtered_keys => true.")
}

/// A replicated table of the same dataset whose `bq_name` begins as another does.
#[derive(Deserialize)]
struct Rival {
    table_name: String,
    write_mode: WriteMode,
    bq_name: String,
}

/// Why a table cannot have the names that these options need. The tables with these ids do not count.
fn clash(spec: &Spec, ignored: &[i64]) -> Option<String> {
    let name = spec.bq_name.as_deref()?;
    let question = json!({ "ignored": ignored, "dataset": spec.dataset, "bq_name": name });
    configuration::read::<Vec<Rival>>("_rivals", &question).into_iter().find_map(|Rival { table_name, write_mode, bq_name }| {
        if placement::takes_name(write_mode, &bq_name, name) {
            Some(format!("Table \"{table_name}\" already has the BigQuery name \"{name}\"."))
        } else {
            placement::takes_name(spec.mode(), name, &bq_name)
                .then(|| format!("It would also need the BigQuery name \"{bq_name}\", which table \"{table_name}\" has."))
        }
    })
}

/// After a change of the destination's dataset, which some tables may have named as their own.
pub fn check_all_names() -> Result<(), Error> {
    let spec = |table: &Bound| table.spec.options.map_columns(|_, _| None::<String>);
    let tables = configuration::read::<Vec<Entry>>("_replicated", &());
    let mut placed = tables.iter().filter(|entry| entry.options.table.spec.options.dataset.is_some());
    placed.find_map(|entry| clash(&spec(&entry.options.table), &[entry.id])).map_or(Ok(()), |detail| {
        let hint = "First give one of them another bq_name, with bq_cdc.alter_table.";
        Err(Error::new(Error::DUPLICATE_OBJECT, detail, hint)
            .saying("two tables would have one name in the dataset"))
    })
}
