//! Which names BigQuery accepts, and what becomes of the others.

use unicode_properties::{GeneralCategory, GeneralCategoryGroup, UnicodeGeneralCategory};

/// BigQuery allows 1,024 bytes. The rest is for the suffix of a physical table.
pub const MAX_TABLE_NAME_BYTES: usize = 900;
/// The view in each dataset that says how fresh its tables are. The name of the table behind it begins so too.
pub const SYNC_VIEW: &str = "_bq_cdc_sync";

/// BigQuery's own, then ours. They are matched ignoring case.
const RESERVED_PREFIXES: [&str; 11] = [
    "_table_",
    "_file_",
    "_partition",
    "_row_timestamp",
    "__root__",
    "_colidentifier",
    "_change_sequence_number",
    "_change_type",
    "_change_timestamp",
    "_field_",
    "_etl_",
];

fn fits_table(c: char) -> bool {
    use GeneralCategoryGroup::{Letter, Mark, Number};
    c == ' '
        || matches!(c.general_category_group(), Letter | Mark | Number)
        || matches!(
            c.general_category(),
            GeneralCategory::ConnectorPunctuation | GeneralCategory::DashPunctuation
        )
}

fn fits_column(c: char) -> bool {
    fits_table(c) || "&%=+:'<>#|".contains(c)
}

fn mend(name: &str, fits: fn(char) -> bool) -> String {
    name.chars().map(|c| if fits(c) { c } else { '_' }).collect()
}

/// Cyrillic letters, and the Latin ones that they cannot be told from.
const LOOK_ALIKES: [&str; 2] = ["аеорсухіјѕАВЕКМНОРСТУХІЈЅ", "aeopcyxijsABEKMHOPCTYXIJS"];

/// The Latin name that was meant, if this is one with a Cyrillic look-alike typed by mistake:
/// it has no other Cyrillic, and either mixes the two within a word or is mostly Latin.
pub fn latin_twin(name: &str) -> Option<String> {
    let is_cyrillic = |c: char| ('\u{400}'..='\u{52F}').contains(&c);
    let count = |text: &str| {
        (
            text.chars().filter(char::is_ascii_alphabetic).count(),
            text.chars().filter(|&c| is_cyrillic(c)).count(),
        )
    };
    let is_mixed = |word: &str| matches!(count(word), (1.., 1..));
    let (latin, cyrillic) = count(name);
    let twin = |c: char| match is_cyrillic(c) {
        true => {
            LOOK_ALIKES[0].chars().zip(LOOK_ALIKES[1].chars()).find(|&(from, _)| from == c).map(|(_, to)| to)
        }
        false => Some(c),
    };
    let is_mistake =
        cyrillic > 0 && (latin > cyrillic || name.split(|c: char| !c.is_alphabetic()).any(is_mixed));
    is_mistake.then(|| name.chars().map(twin).collect())?
}

fn meant(name: &str) -> String {
    latin_twin(name).unwrap_or_else(|| name.into())
}

/// A table of `public` keeps its name, and any other is `schema_table`.
pub fn table_name(schema: &str, table: &str) -> String {
    match schema {
        "public" => mend(&meant(table), fits_table),
        _ => mend(&format!("{}_{}", meant(schema), meant(table)), fits_table),
    }
}

pub fn is_table_name(name: &str) -> bool {
    (1..=MAX_TABLE_NAME_BYTES).contains(&name.len()) && name.chars().all(fits_table)
}

/// The name that a column has in BigQuery, unless another column has it already.
pub fn column_name(name: &str) -> String {
    let name = mend(&meant(name), fits_column);
    let lower = name.to_lowercase();
    match RESERVED_PREFIXES.iter().any(|prefix| lower.starts_with(prefix)) {
        true => format!("pg{name}"),
        false => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepted_names_are_kept() {
        for name in ["id", "Tag", "имя", "注文", "unit price", "2nd", "a-b", "100%"] {
            assert_eq!(column_name(name), name);
        }
        assert_eq!(table_name("public", "заказы 2"), "заказы 2");
    }

    #[test]
    fn a_cyrillic_look_alike_in_a_latin_name_is_taken_for_a_typo() {
        assert_eq!(column_name("pri\u{441}e"), "price");
        assert_eq!(column_name("col_\u{430}"), "col_a");
        assert_eq!(table_name("public", "\u{43e}rders"), "orders");
        for name in ["price", "сор", "сор_id", "имя_id", "userимя"] {
            assert_eq!(latin_twin(name), None, "{name}");
        }
    }

    #[test]
    fn refused_names_are_mended() {
        assert_eq!(column_name("a.b`c"), "a_b_c");
        assert_eq!(column_name("_CHANGE_TYPE"), "pg_CHANGE_TYPE");
        assert_eq!(column_name(".etl.uuid"), "pg_etl_uuid");
        assert_eq!(table_name("sales", "q1.orders"), "sales_q1_orders");
        assert!(!is_table_name("") && !is_table_name("a/b") && !is_table_name(&"é".repeat(451)));
    }
}
