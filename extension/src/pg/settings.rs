//! The `bq_cdc.*` settings.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};

use super::process;

static SOCKET: GucSetting<Option<CString>> =
    GucSetting::<Option<CString>>::new(Some(c"/run/bq-cdc/sidecar.sock"));
static SIDECAR_USER: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(Some(c"bq-cdc"));
static MAX_COPIERS: GucSetting<i32> = GucSetting::<i32>::new(2);
static COPY_RANGE_BLOCKS: GucSetting<i32> = GucSetting::<i32>::new(16_384);
static MAX_COPY_STALL_S: GucSetting<i32> = GucSetting::<i32>::new(600);
static MAX_RETAINED_WAL_MB: GucSetting<i32> = GucSetting::<i32>::new(-1);
static MAX_CATALOG_XMIN_AGE: GucSetting<i32> = GucSetting::<i32>::new(1_000_000_000);
static MAX_FILTER_TIME_MS: GucSetting<i32> = GucSetting::<i32>::new(500);
static FIRST_PRIMARY_SLOT_NAME: OnceLock<String> = OnceLock::new();

pub fn define() {
    FIRST_PRIMARY_SLOT_NAME.get_or_init(|| process::setting(c"primary_slot_name"));
    GucRegistry::define_string_guc(
        c"bq_cdc.socket",
        c"Path of the sidecar's Unix socket.",
        c"",
        &SOCKET,
        GucContext::Sighup,
        GucFlags::SUPERUSER_ONLY,
    );
    GucRegistry::define_string_guc(
        c"bq_cdc.sidecar_user",
        c"Operating-system user that the sidecar runs as.",
        c"Rows go only to a process of this user, of the server's own user, or of root.",
        &SIDECAR_USER,
        GucContext::Sighup,
        GucFlags::SUPERUSER_ONLY,
    );
    let integers = [
        (c"bq_cdc.max_copiers", c"Copiers that may run at once in a database.", &MAX_COPIERS, 1, GucFlags::empty()),
        (
            c"bq_cdc.copy_range_size",
            c"Size of the pieces that copiers share a table in.",
            &COPY_RANGE_BLOCKS,
            1,
            GucFlags::UNIT_BLOCKS,
        ),
        (
            c"bq_cdc.max_copy_stall",
            c"How long a copy that makes no progress keeps its snapshot.",
            &MAX_COPY_STALL_S,
            1,
            GucFlags::UNIT_S,
        ),
        (
            c"bq_cdc.max_retained_wal",
            c"WAL and spill files that the slot may retain before lagging tables are copied again; -1 derives it from free space.",
            &MAX_RETAINED_WAL_MB,
            -1,
            GucFlags::UNIT_MB,
        ),
        (
            c"bq_cdc.max_catalog_xmin_age",
            c"Transactions that the slot may hold vacuum back by before lagging tables are copied again.",
            &MAX_CATALOG_XMIN_AGE,
            1000,
            GucFlags::empty(),
        ),
        (
            c"bq_cdc.max_filter_time",
            c"How long a row filter may take for one row before its table stops.",
            &MAX_FILTER_TIME_MS,
            1,
            GucFlags::UNIT_MS,
        ),
    ];
    for (name, description, setting, least, unit) in integers {
        GucRegistry::define_int_guc(
            name,
            description,
            c"",
            setting,
            least,
            i32::MAX,
            GucContext::Sighup,
            unit,
        );
    }
}

pub fn socket() -> PathBuf {
    OsString::from_vec(SOCKET.get().unwrap_or_default().into_bytes()).into()
}

pub fn sidecar_user() -> String {
    SIDECAR_USER.get().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn max_copiers() -> usize {
    MAX_COPIERS.get() as usize
}

pub fn copy_range_blocks() -> u32 {
    COPY_RANGE_BLOCKS.get() as u32
}

pub fn max_copy_stall() -> Duration {
    Duration::from_secs(MAX_COPY_STALL_S.get() as u64)
}

/// The slot that this server streamed from as a standby. Failover managers clear the setting when they promote.
pub fn primary_slot_name() -> Option<String> {
    let now = Some(process::setting(c"primary_slot_name")).filter(|name| !name.is_empty());
    now.or_else(|| FIRST_PRIMARY_SLOT_NAME.get().cloned())
}

/// In bytes, or `None` to derive it from the free space.
pub fn max_retained_wal() -> Option<u64> {
    u64::try_from(MAX_RETAINED_WAL_MB.get()).ok().map(|megabytes| megabytes << 20)
}

pub fn max_catalog_xmin_age() -> u32 {
    MAX_CATALOG_XMIN_AGE.get() as u32
}

pub fn max_filter_time() -> Duration {
    Duration::from_millis(MAX_FILTER_TIME_MS.get() as u64)
}
