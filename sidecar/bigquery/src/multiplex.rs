//! Which call a default stream's appends go on.
//!
//! BigQuery counts each call against a quota of connections. The first streams get one each, and
//! the rest share a few for each dataset: only default streams of one location may.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::call::Call;
use crate::outgoing::Target;
use crate::transport::Transport;
use crate::{Descriptor, TableRef};

const OWN_CALLS: usize = 32;
const SHARED_CALLS: usize = 16;
/// Another shared call is opened when each has this many appenders.
const CROWD: usize = 16;
/// A call that has had this many streams takes no more, which bounds what is remembered of it.
const MAX_STREAMS: usize = 4096;

struct Shared {
    call: Weak<Call>,
    /// BigQuery may ignore a second descriptor for a stream, which would lose values silently.
    descriptors: HashMap<String, Descriptor>,
}

#[derive(Default)]
struct Calls {
    own: Vec<Weak<Call>>,
    shared: HashMap<(String, String), Vec<Shared>>,
}

#[derive(Default)]
pub(crate) struct DefaultCalls(Mutex<Calls>);

impl DefaultCalls {
    pub fn choose(&self, transport: &Arc<Transport>, table: &TableRef, target: &Target) -> Arc<Call> {
        let Calls { own, shared } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        own.retain(|call| call.strong_count() > 0);
        if own.len() < OWN_CALLS {
            let call = Call::new(transport, &target.stream, false);
            own.push(Arc::downgrade(&call));
            return call;
        }
        let calls = shared.entry((table.project.clone(), table.dataset.clone())).or_default();
        calls.retain(|shared| {
            shared.descriptors.len() < MAX_STREAMS
                && shared.call.upgrade().is_some_and(|call| call.is_sound())
        });
        let is_full = calls.len() >= SHARED_CALLS;
        let fits = |shared: &&mut Shared| {
            shared.descriptors.get(&target.stream).is_none_or(|known| *known == target.descriptor)
                && (is_full || shared.call.strong_count() < CROWD)
        };
        let least = calls.iter_mut().filter(fits).min_by_key(|shared| shared.call.strong_count());
        let known = (target.stream.clone(), target.descriptor.clone());
        if let Some((call, shared)) = least.and_then(|shared| Some((shared.call.upgrade()?, shared))) {
            shared.descriptors.extend([known]);
            return call;
        }
        let call = Call::new(transport, &target.stream, true);
        calls.push(Shared { call: Arc::downgrade(&call), descriptors: [known].into() });
        call
    }
}
