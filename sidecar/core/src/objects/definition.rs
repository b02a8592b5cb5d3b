//! What a table's objects in BigQuery should look like, and whose they are.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bq_cdc_bigquery_types::{Expiry, Field, Mode, Partitioning, Routine, Table as Object, TableRef};
use bq_cdc_protocol::intent::{Placement, WriteMode};
use bq_cdc_protocol::message::Problem;
use xxhash_rust::xxh3::xxh3_128;

use super::{expiry, placement};
use crate::googlesql::archives::Archives;
use crate::googlesql::history::{BODY, COMPACTED, CURRENT, Function, Model, VERSIONS};
use crate::googlesql::{comment, gate, mirror};
use crate::layout::{self, Layout, Mapped, folded};
use crate::scheduler::Table;
use crate::state::{Run, TableState};

/// The table into which a history is compacted.
pub fn base_table(table: &Table) -> TableRef {
    table.object(&format!("{}{COMPACTED}", table.choices.bq_name))
}

/// What follows a table's name in that of its [bequest](super::bequest).
pub(super) const BEQUEST: &str = "__bq_cdc_bequest";

const SOURCE: &str = "bq_cdc_source";
/// The server that may write to it. Those that release 0.1.0 set up have no name, and put no such label.
const OWNER: &str = "bq_cdc_owner";
const MODE: &str = "bq_cdc_mode";
const GENERATION: &str = "bq_cdc_generation";
/// On a mirror's view: its physical table's name, less the view's.
const SHOWS: &str = "bq_cdc_shows";
/// On a mirror's objects and a history's table: a hash of the definition that was last written.
const SHAPE: &str = "bq_cdc_shape";

/// The server, source table and mode that an object is labelled with.
#[derive(Clone, Copy, PartialEq)]
pub struct Owner<'a> {
    pub server: &'a str,
    pub source: &'a str,
    pub mode: WriteMode,
}

/// What a history's queries are made from.
#[derive(Clone, PartialEq)]
pub struct History {
    pub model: Model,
    /// By attnum.
    pub comments: Vec<(i16, String)>,
}

impl History {
    /// `None` while the table has no generation.
    pub fn of(table: &Table, state: &TableState) -> Option<Self> {
        let mut model = Model::new(table.public_table(), state)?;
        model.has_soft_deletes = table.placement().has_soft_deletes && model.shows_key();
        Some(Self { model, comments: state.run.as_ref()?.relation_info.comments.clone() })
    }
}

/// A history's views and functions, by name.
#[derive(PartialEq)]
pub struct Queries {
    /// Each comes after those that it reads.
    pub views: Vec<(String, Object)>,
    pub functions: [(String, Routine); 2],
    /// How many of the source's columns they have.
    pub width: usize,
}

impl<'a> Owner<'a> {
    pub fn of(table: &'a Table) -> Self {
        Self { server: &table.server().owner, source: &table.source, mode: table.choices.mode }
    }

    pub(super) fn labels(self, generation: Option<u64>) -> BTreeMap<String, String> {
        let owner = [(SOURCE, self.source.into()), (MODE, self.mode.name().into())];
        let server = (!self.server.is_empty()).then(|| (OWNER, self.server.into()));
        let labels = owner
            .into_iter()
            .chain(server)
            .chain(generation.map(|generation| (GENERATION, generation.to_string())));
        labels.map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// A routine has no labels, so its description ends in this.
    fn signature(self) -> String {
        match self.server {
            "" => format!("{SOURCE}={}", self.source),
            server => format!("{SOURCE}={} {OWNER}={server}", self.source),
        }
    }

    /// Whose a routine is. Only a history has one.
    pub fn of_routine(routine: &'a Routine) -> Option<Self> {
        let (_, signature) = routine.description.rsplit_once(&format!("{SOURCE}="))?;
        let (source, server) = signature.split_once(&format!(" {OWNER}=")).unwrap_or((signature, ""));
        Some(Self { server, source, mode: WriteMode::AppendOnly })
    }

    /// Whose an object is, if bq_cdc has made it.
    pub fn of_object(object: &'a Object) -> Option<Self> {
        let label = |name| object.labels.get(name).map(String::as_str);
        let mode = [WriteMode::CurrentState, WriteMode::AppendOnly]
            .into_iter()
            .find(|mode| Some(mode.name()) == label(MODE))?;
        Some(Self { server: label(OWNER).unwrap_or_default(), source: label(SOURCE)?, mode })
    }

    pub fn owns(self, object: &Object) -> bool {
        Owner::of_object(object) == Some(self)
    }

    /// Why an object with this owner, or with none, is not ours to write.
    pub fn objection(self, found: Option<Owner>) -> Option<&'static str> {
        Some(match found {
            Some(found) if found == self => return None,
            Some(found) if found.server != self.server && found.mode == self.mode => {
                "belongs to another server"
            }
            Some(found) if found.source == self.source => "holds this table in the other write mode",
            Some(_) => "holds another table, or this table of another database",
            None => "was not made by bq_cdc",
        })
    }

    /// A function of the history `name`.
    pub(super) fn function(self, function: Function, name: &str, definition_body: String) -> Routine {
        let what = match function {
            Function::AsOf => format!("The source of {name} as it was at a time."),
            Function::Changes => format!("The rows of {name} that changed after one time and up to another."),
        };
        Routine {
            description: format!("{what} {}", self.signature()),
            parameters: function.arguments().iter().map(|&argument| (argument, "TIMESTAMP")).collect(),
            definition_body,
            etag: None,
        }
    }

    /// Refuses a routine that is not this source's.
    pub fn check_routine(self, name: &TableRef, routine: &Routine) -> Result<(), Problem> {
        match Owner::of_routine(routine) == Some(self) {
            true => Ok(()),
            false => Err(Problem::new(
                format!("the BigQuery function {name} was not made by bq_cdc for this table"),
                "Delete it in BigQuery, or give the table here another bq_name.",
            )),
        }
    }

    /// The table that rows are appended to.
    pub fn physical(self, generation: u64, run: &Run, layout: &Layout, placed: &Placement) -> Object {
        let schema = &run.schema;
        let own = layout::own_columns(self.mode).into_iter();
        let own = own.map(|own| {
            new_field(
                own.name,
                own.bq_type.name(),
                if own.repeated { Mode::Repeated } else { Mode::Nullable },
            )
        });
        let mut table = self.object(Some(generation), &run.relation_info.comments, &layout.fields);
        table.fields.extend(own);
        if self.mode == WriteMode::AppendOnly {
            table.fields.push(new_field(layout::KEY, "STRING", Mode::Nullable));
            partition(&mut table, Some(Partitioning::new(layout::SOURCE_TIMESTAMP, "DAY")));
            return with_shape(table);
        }
        partition(&mut table, placement::partitioning(placed, &layout.fields));
        table.clustering = placement::clustering(placed, schema, &layout.fields);
        table.primary_key = layout.key_fields(schema).iter().map(|field| field.name.clone()).collect();
        if !layout::has_plain_key(schema) {
            table.fields.push(new_field(layout::KEY, "STRING", Mode::Nullable));
            table.primary_key = vec![layout::KEY.into()];
        }
        for field in table.fields.iter_mut().filter(|field| table.primary_key.contains(&field.name)) {
            field.mode = Mode::Required;
        }
        with_shape(table)
    }

    /// A mirror's view.
    pub fn view(
        self,
        name: &TableRef,
        physical: &TableRef,
        generation: u64,
        run: &Run,
        state: &TableState,
    ) -> Object {
        let mut object = self.object(Some(generation), &run.relation_info.comments, &state.layout.shown);
        object
            .labels
            .insert(SHOWS.into(), physical.table.strip_prefix(&name.table).unwrap_or_default().into());
        let query = match state.is_whole() {
            true if state.predecessors.are_exposed => mirror::failing_query(&state.layout, gate::EXPOSED),
            true => mirror::query(physical, &state.layout, &run.schema.key, &state.predecessors.archives),
            false => mirror::failing_query(&state.layout, gate::NO_COPY),
        };
        object.view = Some(Archives::annotate(query, state, run));
        with_shape(object)
    }

    /// What reads the history `name`. They serve every generation, and so are labelled with none.
    /// `body` is the query of the view that `<name>_current` reads, if it has one.
    pub fn queries(
        self,
        name: &TableRef,
        History { model, comments }: &History,
        body: Option<String>,
    ) -> Queries {
        let named = |suffix| TableRef { table: format!("{}{suffix}", name.table), ..name.clone() };
        let view = |suffix, query, columns: &[Mapped]| {
            (named(suffix).table, Object { view: Some(query), ..self.object(None, comments, columns) })
        };
        let renamed = model.shown().into_iter().zip(model.version_names());
        let renamed: Vec<_> = renamed.map(|(column, name)| Mapped { name, ..column }).collect();
        let function = |function: Function, body| {
            (function.name(&name.table), self.function(function, &name.table, body))
        };
        // BigQuery lists a view's columns as they were when it got its query, so that must change with them.
        let columns =
            Vec::from_iter(model.columns.iter().map(|column| (&column.name, column.bq_type, column.native)));
        let shape = format!(
            "{:032x}",
            xxh3_128(serde_json::json!([columns, model.has_soft_deletes]).to_string().as_bytes())
        );
        let current = match body {
            Some(_) => comment::write(&shape, &format!("SELECT * FROM {}", named(BODY).quoted())),
            None => model.current_view(),
        };
        let views = [view(CURRENT, current, &model.shown()), view(VERSIONS, model.versions_view(), &renamed)];
        Queries {
            views: body.map(|query| view(BODY, query, &[])).into_iter().chain(views).collect(),
            functions: [
                function(Function::AsOf, model.as_of()),
                function(Function::Changes, model.changes()),
            ],
            width: model.columns.len(),
        }
    }

    /// A history's compacted table, with the columns of [`Model::current`].
    pub fn compacted(self, run: &Run, model: &Model, placed: &Placement) -> Object {
        let columns = model.shown();
        let mut table = self.object(None, &run.relation_info.comments, &columns);
        for (field, column) in table.fields.iter_mut().zip(&model.columns) {
            let mut shown = layout::shown_field(&column.name, column.bq_type, column.native);
            field.description().inspect(|description| shown.set_description(description));
            *field = shown;
        }
        table
            .fields
            .extend(model.own_columns().iter().map(|&(name, own)| layout::shown_field(name, own, None)));
        partition(&mut table, placement::partitioning(placed, &columns));
        table.clustering = placement::clustering(placed, &run.schema, &columns);
        table
    }

    /// With the source's comments as descriptions.
    fn object(self, generation: Option<u64>, comments: &[(i16, String)], columns: &[Mapped]) -> Object {
        let comment = |attnum| comments.iter().find(|comment| comment.0 == attnum).map(|comment| &comment.1);
        let field = |column: &Mapped| {
            let mut field = new_field(&column.name, column.bq_type.name(), Mode::Nullable);
            if let Some(comment) = comment(column.attnum) {
                field.set_description(comment);
            }
            field
        };
        let (labels, fields) = (self.labels(generation), columns.iter().map(field).collect());
        Object { labels, description: comment(0).cloned(), fields, ..Default::default() }
    }
}

fn new_field(name: &str, type_name: &str, mode: Mode) -> Field {
    Field::new(name, type_name, mode).without_collation()
}

/// For a table that has just been made. Under a collation, two keys could be one.
pub fn require_no_collation(name: &TableRef, made: &Object) -> Result<(), Problem> {
    made.fields.iter().find(|field| field.is_collated()).map_or(Ok(()), |field| {
        let message =
            format!("BigQuery has given the column {} of {name} its dataset's collation", field.name);
        Err(Problem::new(message, "Give the table a dataset without a default collation."))
    })
}

fn partition(table: &mut Object, partitioning: Option<Partitioning>) {
    table.labels.extend(partitioning.as_ref().map(|_| (expiry::LABEL.0.into(), expiry::LABEL.1.into())));
    table.partitioning = partitioning;
}

pub(super) fn is_own_label(name: &str) -> bool {
    name.starts_with("bq_cdc_")
}

/// Refuses an object that is not this table's on this server. Nothing is written or deleted but after this.
pub fn check(table: &Table, name: &TableRef, object: &Object) -> Result<(), Problem> {
    let (own, found) = (Owner::of(table), Owner::of_object(object));
    let Some(fault) = own.objection(found) else { return Ok(()) };
    if found.is_some_and(|found| found.server != own.server && found.mode == own.mode) {
        return Err(table.report_other_owner(name));
    }
    let hint = "Give the table another bq_name with bq_cdc.alter_table, or delete that one in BigQuery.";
    Err(Problem::new(format!("the BigQuery table {name} {fault}"), hint))
}

fn with_shape(mut object: Object) -> Object {
    let Object {
        etag: _,
        labels,
        description,
        fields,
        primary_key,
        clustering,
        partitioning,
        view,
        extras: _,
        expiry: _,
    } = &object;
    let text = serde_json::json!([labels, description, fields, primary_key, clustering, partitioning, view]);
    object.labels.insert(SHAPE.into(), format!("{:032x}", xxh3_128(text.to_string().as_bytes())));
    object
}

/// What counts of a listed object, if it needs no closer look.
pub fn listed(Object { mut labels, partitioning, expiry, .. }: Object) -> Option<Object> {
    labels.retain(|name, _| is_own_label(name));
    (labels.contains_key(SHAPE) && !expiry.is_set()).then(|| Object {
        labels,
        partitioning,
        ..Default::default()
    })
}

/// Whether the object with this listing metadata was last written as `wanted`.
pub fn is_listing_of(listed: &Object, wanted: &Object) -> bool {
    listed.partitioning == wanted.partitioning
        && wanted.labels.contains_key(SHAPE)
        && wanted.labels.iter().all(|(name, value)| listed.labels.get(name) == Some(value))
}

/// Whether this `<name>_current` only reads its body.
pub fn reads_body(current: &Object) -> bool {
    current.view.as_deref().and_then(comment::read::<String>).is_some()
}

pub fn generation(object: &Object) -> Option<u64> {
    object.labels.get(GENERATION)?.parse::<u32>().ok().map(u64::from)
}

/// The physical table behind a mirror's view.
pub fn shown_table(name: &TableRef, view: &Object) -> Option<String> {
    view.labels
        .get(SHOWS)
        .filter(|suffix| suffix.starts_with("__g"))
        .map(|suffix| format!("{}{suffix}", name.table))
}

/// The tables that a query on this one reads: itself, or those behind a mirror's view.
pub fn stored_tables(name: &TableRef, object: &Object) -> Vec<TableRef> {
    let Some(query) = &object.view else { return vec![name.clone()] };
    let archives =
        Archives::read(query).into_iter().flat_map(|archives| archives.tables).map(|held| held.name);
    let tables: BTreeSet<_> = archives.chain(shown_table(name, object)).collect();
    tables.into_iter().map(|table| TableRef { table, ..name.clone() }).collect()
}

pub fn missing_fields<'a>(actual: &Object, wanted: &'a Object) -> impl Iterator<Item = &'a Field> + use<'a> {
    let present: HashSet<_> = actual.fields.iter().map(|field| folded(&field.name)).collect();
    wanted.fields.iter().filter(move |field| !present.contains(&folded(&field.name)))
}

/// By column, the descriptions of a view that are not the source's comments.
pub(super) fn users_descriptions(actual: &Object, wanted: &Object) -> BTreeMap<String, String> {
    let comments: HashSet<_> = wanted.fields.iter().filter_map(Field::description).chain([""]).collect();
    let users = |field: &Field| {
        Some((field.name.clone(), field.description().filter(|it| !comments.contains(it))?.into()))
    };
    actual.fields.iter().filter_map(users).collect()
}

/// The view with these descriptions, under its columns' present names, where the source has no comment.
pub(super) fn described(view: &Object, descriptions: BTreeMap<String, String>, layout: &Layout) -> Object {
    let mut view = view.clone();
    for (name, description) in descriptions {
        let former = layout.former_names.iter().find(|former| former.1 == name);
        let renamed = former.and_then(|former| layout.shown.iter().find(|shown| shown.attnum == former.0));
        let place = |name: &str| view.fields.iter().position(|field| field.name == name);
        let place = place(&name).or_else(|| place(&renamed?.name));
        // Our own columns are not among the fields.
        let place = place.unwrap_or_else(|| {
            view.fields.push(Field::new(&name, "", Mode::Nullable));
            view.fields.len() - 1
        });
        if view.fields[place].description().is_none() {
            view.fields[place].set_description(&description);
        }
    }
    view
}

/// The patch that makes `actual` serve as `wanted`, if it does not. Columns are only ever added,
/// and the labels, descriptions and policy tags that users have set are kept. `expiry` says which of that to remove.
pub fn patch(
    name: &TableRef,
    actual: &Object,
    wanted: &Object,
    expiry: Expiry,
) -> Result<Option<Object>, Problem> {
    let mut patch =
        Object { etag: actual.etag.clone(), labels: actual.labels.clone(), expiry, ..Default::default() };
    patch.partitioning = actual.partitioning.clone().filter(|_| expiry.clears_partitions);
    patch.extras.clone_from(&wanted.extras);
    patch.extras.retain(|name, value| actual.extras.get(name) != Some(value));
    patch.labels.extend(wanted.labels.clone());
    let differs = |wanted: &&str, actual: Option<&str>| *wanted != actual.unwrap_or_default();
    patch.description = wanted
        .description
        .as_deref()
        .filter(|wanted| differs(wanted, actual.description.as_deref()))
        .map(String::from);
    patch.view = wanted.view.clone().filter(|_| wanted.view != actual.view);
    if wanted.clustering != actual.clustering {
        patch.clustering.clone_from(&wanted.clustering);
    }
    // A view's columns come from its query, so they can be described only once that is in place.
    let mut fields = actual.fields.clone();
    let places: BTreeMap<_, _> =
        fields.iter().enumerate().map(|(place, field)| (folded(&field.name), place)).collect();
    for field in wanted.fields.iter().filter(|_| patch.view.is_none()) {
        match places.get(&folded(&field.name)).map(|&place| &mut fields[place]) {
            None => fields.extend(wanted.view.is_none().then(|| field.clone())),
            Some(found) if found.type_name == field.type_name || wanted.view.is_some() => {
                if let Some(description) =
                    field.description().filter(|wanted| differs(wanted, found.description()))
                {
                    found.set_description(description);
                }
                // A tag on one of our own columns is chosen for this table.
                if !(found.is_protected() && found.name.starts_with("_etl_")) {
                    found.protect_like(field);
                }
            }
            Some(found) => {
                let message = format!(
                    "column {} of {name} is {}, not {}",
                    field.name, found.type_name, field.type_name
                );
                return Err(Problem::new(
                    message,
                    "Undo the change in BigQuery, or delete the table there for a new copy.",
                ));
            }
        }
    }
    if fields != actual.fields {
        patch.fields = fields;
    }
    let unchanged = Object { etag: actual.etag.clone(), labels: actual.labels.clone(), ..Default::default() };
    Ok((patch != unchanged).then_some(patch))
}
