//! Whatever bytes arrive, decoding gives a value or an error, and allocates no more than the cap.

use bq_cdc_protocol::frame::{self, FrameError, Lengths, MAX_FRAME_BYTES, PREFIX_BYTES};
use bq_cdc_protocol::message::{FromDecoder, FromRecorder, Hello, Replay, Report, Role, Segment};
use bq_cdc_protocol::position::{Commit, Lsn};
use bq_cdc_protocol::rows::{Action, Cell, Entry, EntryWriter, Note, Reader};
use bq_cdc_protocol::scan::{Answer, Order};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

fn changes() -> impl Strategy<Value = FromDecoder> {
    let segment = any::<(i64, u32, u32)>().prop_map(|(table, bytes, rows)| Segment {
        table,
        bytes,
        rows,
        ..Segment::default()
    });
    (any::<(u64, u64)>(), vec(segment, 0..8)).prop_map(|((decoded, epoch), segments)| FromDecoder::Changes {
        decoded: Lsn(decoded),
        epoch,
        segments,
    })
}

/// Small bytes are tags and short lengths, and the large ones announce long lengths.
fn garbage() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![0..4_u8, 250..=255_u8, any::<u8>(), prop::sample::select(b"BIUDTN".to_vec())], 0..64)
}

fn entries(payload: &[u8]) -> Result<Vec<Entry<'_>>, FrameError> {
    let mut reader = Reader(payload);
    std::iter::from_fn(|| reader.entry().transpose()).collect()
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_frame_comes_back_whole_and_no_part_of_it_passes(message in changes(), payload in 0..1_usize << 20) {
        let head = frame::head(&message, payload)?;
        let (prefix, body) = head.split_first_chunk::<PREFIX_BYTES>().unwrap();
        prop_assert_eq!(Lengths::parse(prefix)?, Lengths { message: body.len(), payload });
        prop_assert_eq!(frame::decode::<FromDecoder>(body)?, message);
        for cut in 0..body.len() {
            prop_assert!(frame::decode::<FromDecoder>(&body[..cut]).is_err());
        }
        prop_assert!(frame::decode::<FromDecoder>(&[body, &[0]].concat()).is_err());
    }

    #[test]
    fn a_prefix_passes_exactly_if_it_is_within_the_cap(message in 0..1_u64 << 27, payload in prop_oneof![0..1_u64 << 26, 0..1_u64 << 32]) {
        let parsed = Lengths::parse(&(message | payload << 32).to_le_bytes());
        prop_assert_eq!(parsed.is_ok(), message + payload <= MAX_FRAME_BYTES as u64);
    }

    #[test]
    fn garbage_that_decodes_is_a_message_that_we_could_have_sent(bytes in garbage()) {
        macro_rules! check {
            ($($message:ty),*) => {$(
                if let Ok(message) = frame::decode::<$message>(&bytes) {
                    prop_assert!(frame::head(&message, 0)?.len() <= PREFIX_BYTES + bytes.len());
                }
            )*};
        }
        check!(Hello, FromRecorder, Report, FromDecoder, Replay, Order, Answer, Note);
        if let Ok(entries) = entries(&bytes) {
            prop_assert!(entries.len() * 9 <= bytes.len());
        }
    }

    #[test]
    fn rows_come_back_cell_for_cell_and_a_cut_one_is_refused(values in vec(prop::option::of(vec(any::<u8>(), 0..20)), 1..6), ordinal: u64) {
        let (mut writer, commit) = (EntryWriter::default(), Commit { lsn: Lsn(7), xid: 8, time: -9 });
        writer.begin(&commit);
        let row_start = writer.bytes().len();
        writer.row(Action::Insert, ordinal);
        writer.image(|_| {});
        writer.image(|cells| values.iter().for_each(|value| match value {
            Some(value) => cells.variable(value),
            None => cells.null(),
        }));

        let read = entries(writer.bytes())?;
        let [Entry::Begin(begun), Entry::Row { action: Action::Insert, ordinal: counted, old: [], new }] = read[..] else {
            return Err(TestCaseError::fail(format!("{read:?}")));
        };
        prop_assert_eq!((begun, counted), (commit, ordinal));
        let mut cells = Reader(new);
        for value in &values {
            prop_assert_eq!(cells.cell(None)?, value.as_deref().map_or(Cell::Null, Cell::Value));
        }
        for cut in row_start + 1..writer.bytes().len() {
            prop_assert!(entries(&writer.bytes()[..cut]).is_err());
        }
    }
}

#[test]
fn a_length_inside_a_message_cannot_exceed_the_cap() {
    let hello = Hello { session: 1, role: Role::Copier { table: 1, export: Some(String::new()) } };
    let mut body = frame::head(&hello, 0).unwrap().split_off(PREFIX_BYTES);
    // The string's length comes last. Allocating an exabyte would abort the test.
    body.pop();
    body.push(253);
    body.extend((1_u64 << 60).to_le_bytes());
    assert!(frame::decode::<Hello>(&body).is_err());
}

#[test]
fn greetings_tell_another_version_from_another_protocol() {
    let mut greeting = frame::greeting();
    assert_eq!(frame::check_greeting(&greeting), Ok(()));
    greeting[6..].copy_from_slice(&999_u16.to_le_bytes());
    assert_eq!(frame::check_greeting(&greeting), Err(FrameError::OtherVersion(999)));
    assert_eq!(frame::check_greeting(b"GET / HT"), Err(FrameError::NotOurProtocol));
}
