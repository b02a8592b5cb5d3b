//! Which table and which columns stored options mean.
//!
//! Options refer to columns by ids of our own, since attnums do not survive a restore, a rebuild or a
//! swap. While a table lives, an id stays with its attnum through every rename: see [`Binding::observe`].
//! To another table it goes by name: see [`Binding::rebind`].

use serde::{Deserialize, Serialize};

/// A column's place in its binding, counting from zero.
pub type ColumnId = u32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Binding {
    /// Zero if no table has been found for it.
    #[serde(skip_serializing_if = "is_default")]
    pub relation: u32,
    pub schema: String,
    pub name: String,
    /// The table has been dropped, so one that has its name now is another.
    #[serde(skip_serializing_if = "is_default")]
    pub is_gone: bool,
    /// The number of the last of the table's changes that this has taken in.
    #[serde(skip_serializing_if = "is_default")]
    pub seen: i32,
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Column {
    /// Zero if the table never had it.
    #[serde(skip_serializing_if = "is_default")]
    pub attnum: i16,
    /// All that it has had, the latest last.
    pub names: Vec<String>,
    /// Former names that say nothing of what it holds, since it was sent in clear after it had them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spent_names: Vec<String>,
    /// The columns whose values it may show: it was generated from them, or it came when they went.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub origins: Vec<ColumnId>,
    #[serde(skip_serializing_if = "is_default")]
    pub state: State,
    /// Whether the catalog says now that it is generated from other columns.
    #[serde(skip)]
    pub is_generated: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Present,
    Dropped,
    /// A rebind did not find its name.
    Lost,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A column of a table: its attnum and its name.
pub type Attribute = (i16, String);

/// What the catalog, and the record of its changes, say of one relation.
#[derive(Default)]
pub struct Sighting {
    pub relation: u32,
    pub exists: bool,
    /// Its schema and name, or the last that it had.
    pub place: Option<(String, String)>,
    pub columns: Vec<Attribute>,
    /// Each generated column, with one that it is computed from.
    pub generated: Vec<(i16, i16)>,
    /// Oldest first, each with its number.
    pub changes: Vec<(i32, Change)>,
}

pub enum Change {
    Renamed { column: Attribute, before: String },
    Generated { column: Attribute, origin: Attribute },
}

impl Column {
    pub fn name(&self) -> &str {
        self.names.last().map_or("", String::as_str)
    }

    pub fn every_name(&self) -> impl Iterator<Item = &String> {
        self.names.iter().chain(&self.spent_names)
    }

    pub(crate) fn add_spent_names(&mut self, names: impl IntoIterator<Item = String>) {
        for name in names {
            if self.every_name().all(|known| *known != name) {
                self.spent_names.push(name);
            }
        }
    }
}

impl Binding {
    /// For a table that has no options yet.
    pub fn new(sighting: &Sighting) -> Self {
        Self { relation: sighting.relation, ..Self::default() }.observe(sighting)
    }

    pub fn column(&self, id: ColumnId) -> Option<&Column> {
        self.columns.get(id as usize)
    }

    pub fn all(&self) -> impl Iterator<Item = (ColumnId, &Column)> {
        (0..).zip(&self.columns)
    }

    pub fn present(&self) -> impl Iterator<Item = (ColumnId, &Column)> {
        self.all().filter(|(_, column)| column.state == State::Present)
    }

    pub fn id_of(&self, name: &str) -> Option<ColumnId> {
        self.present().find(|(_, column)| column.name() == name).map(|(id, _)| id)
    }

    /// The present column of this name.
    pub fn find(&self, name: &str) -> Option<&Column> {
        self.column(self.id_of(name)?)
    }

    /// Brings it up to date with its own table, and gives each new column an id.
    pub fn observe(mut self, sighting: &Sighting) -> Self {
        if self.relation == 0 {
            return self;
        }
        let seen = self.seen;
        for (number, change) in sighting.changes.iter().filter(|(number, _)| *number > seen) {
            self.seen = *number;
            match change {
                Change::Renamed { column: (attnum, name), before } => {
                    self.note(*attnum, before);
                    // No drop is recorded, and a table that is gone shows none. But the name was free.
                    let had_it = |other: &&mut Column| other.attnum != *attnum && other.name() == name;
                    for other in self.columns.iter_mut().filter(had_it) {
                        if other.state == State::Present {
                            other.state = State::Dropped;
                        }
                    }
                    self.note(*attnum, name);
                }
                Change::Generated { column, origin } => {
                    let (column, origin) = (self.note(column.0, &column.1), self.note(origin.0, &origin.1));
                    self.derive(column, origin);
                }
            }
        }
        if let Some(place) = &sighting.place {
            (self.schema, self.name) = place.clone();
        }
        self.is_gone = !sighting.exists;
        if sighting.exists {
            for column in self.columns.iter_mut().filter(|column| column.state == State::Present) {
                (column.state, column.is_generated) = (State::Dropped, false);
            }
            for (attnum, name) in &sighting.columns {
                let place = self.note(*attnum, name);
                self.columns[place].state = State::Present;
            }
            for &(column, origin) in &sighting.generated {
                if let Some((column, origin)) = self.place_of(column).zip(self.place_of(origin)) {
                    self.columns[column].is_generated = true;
                    self.derive(column, origin);
                }
            }
        }
        self
    }

    /// Binds it to another table, or to none, after a restore, a rebuild or a swap. Columns go by their
    /// latest names. It fails closed: any column that is new may be a lost one under another name, and so
    /// has every lost one among its origins.
    pub fn rebind(mut self, target: &Sighting) -> Self {
        self.columns.iter_mut().for_each(|column| column.attnum = 0);
        (self.relation, self.is_gone) = (target.relation, !target.exists);
        self.seen = target.changes.last().map_or(0, |(number, _)| *number);
        if !target.exists {
            return self;
        }
        let (known, mut lost) = (self.columns.len(), Vec::new());
        for (id, column) in (0..).zip(&mut self.columns).filter(|(_, column)| column.state == State::Present)
        {
            match target.columns.iter().find(|(_, name)| name == column.name()) {
                Some((attnum, _)) => column.attnum = *attnum,
                None => {
                    column.state = State::Lost;
                    lost.push(id);
                }
            }
        }
        self = self.observe(target);
        self.columns[known..].iter_mut().for_each(|column| column.origins.extend(&lost));
        self
    }

    /// What a dump holds: names, and no number of this server's.
    pub fn portable(mut self) -> Self {
        self.columns.iter_mut().for_each(|column| column.attnum = 0);
        Self { relation: 0, seen: 0, ..self }
    }

    /// The ids of a table's first binding follow its attnums, which makes most look-ups one step.
    fn place_of(&self, attnum: i16) -> Option<usize> {
        let usual = usize::try_from(attnum - 1).ok()?;
        match self.columns.get(usual) {
            Some(column) if column.attnum == attnum => Some(usual),
            _ => self.columns.iter().position(|column| column.attnum == attnum),
        }
    }

    /// Makes this the column's latest name, and gives its place.
    fn note(&mut self, attnum: i16, name: &str) -> usize {
        let place = self.place_of(attnum).unwrap_or_else(|| {
            self.columns.push(Column { attnum, ..Column::default() });
            self.columns.len() - 1
        });
        let names = &mut self.columns[place].names;
        if names.last().is_none_or(|latest| latest != name) {
            names.retain(|known| known != name);
            names.push(name.into());
        }
        place
    }

    fn derive(&mut self, column: usize, origin: usize) {
        let origins = &mut self.columns[column].origins;
        if !origins.contains(&(origin as ColumnId)) {
            origins.push(origin as ColumnId);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{renamed, sighting};

    fn attnums(binding: &Binding) -> Vec<i16> {
        binding.columns.iter().map(|column| column.attnum).collect()
    }

    #[test]
    fn an_id_stays_with_a_renamed_column_and_goes_to_another_table_by_its_latest_name() {
        let binding =
            Binding::new(&sighting(&["id", "gone", "a", "b"])).observe(&sighting(&["id", "", "b", "a"]));
        assert_eq!([binding.id_of("b"), binding.id_of("gone")], [Some(2), None]);
        assert_eq!(attnums(&binding.portable().rebind(&sighting(&["a", "id", "b"]))), [2, 0, 3, 1]);
    }

    #[test]
    fn a_new_column_may_be_a_lost_one() {
        let binding = Binding::new(&sighting(&["id", "ssn"])).rebind(&sighting(&["id", "tax"]));
        assert_eq!((binding.columns[1].state, &binding.columns[2].origins[..]), (State::Lost, &[1][..]));
    }

    #[test]
    fn a_dropped_table_keeps_its_last_names_until_a_table_is_found() {
        let dropped = Sighting { changes: vec![renamed(1, 2, "ssn", "tax")], ..Sighting::default() };
        let binding = Binding::new(&sighting(&["id", "ssn"])).observe(&dropped).rebind(&Sighting::default());
        assert_eq!(attnums(&binding.rebind(&sighting(&["tax", "id"]))), [2, 1]);
    }
}
