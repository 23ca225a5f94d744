//! Events as OpenTelemetry metrics.

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Gauge, Histogram, Meter};

use super::{Event, Observer};

/// An [`Observer`] that records metrics on your [`Meter`].
///
/// | Metric | Kind | Attributes |
/// |---|---|---|
/// | `once.requests` | counter | `outcome` |
/// | `once.incidents` | counter | `kind` |
/// | `once.steps` | counter | `outcome` |
/// | `once.interventions` | counter | `action` |
/// | `once.store.duration` | histogram, seconds | `operation`, `failed` |
/// | `once.memory.usage` | gauge, bytes | |
/// | `once.backlog.keys` | gauge | `state`: `due` or `parked` |
/// | `once.backlog.oldest_age` | gauge, seconds | |
///
/// ```
/// let meter = opentelemetry::global::meter("payments");
/// let once = once::Once::builder().observer(once::observe::OpenTelemetry::new(&meter)).build()?;
/// # Ok::<_, once::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct OpenTelemetry {
    requests: Counter<u64>,
    incidents: Counter<u64>,
    steps: Counter<u64>,
    interventions: Counter<u64>,
    store_duration: Histogram<f64>,
    memory: Gauge<u64>,
    backlog: Gauge<u64>,
    oldest_age: Gauge<f64>,
}

impl OpenTelemetry {
    /// Creates the instruments.
    pub fn new(meter: &Meter) -> Self {
        Self {
            requests: meter
                .u64_counter("once.requests")
                .with_description("Requests and function calls, by outcome")
                .build(),
            incidents: meter
                .u64_counter("once.incidents")
                .with_description(
                    "Interruptions, lost leases, takeovers, failed completions, divergences and parked keys",
                )
                .build(),
            steps: meter.u64_counter("once.steps").with_description("Steps, by outcome").build(),
            interventions: meter
                .u64_counter("once.interventions")
                .with_description("Keys and steps that an operator changed")
                .build(),
            store_duration: meter
                .f64_histogram("once.store.duration")
                .with_description("Time taken by calls to the store")
                .with_unit("s")
                .with_boundaries(vec![
                    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
                ])
                .build(),
            memory: meter
                .u64_gauge("once.memory.usage")
                .with_description("Bytes counted against the memory store's budget")
                .with_unit("By")
                .build(),
            backlog: meter
                .u64_gauge("once.backlog.keys")
                .with_description("Keys that are due for recovery, or parked")
                .build(),
            oldest_age: meter
                .f64_gauge("once.backlog.oldest_age")
                .with_description("Age of the oldest key that is due or parked")
                .with_unit("s")
                .build(),
        }
    }
}

impl Observer for OpenTelemetry {
    fn observe(&self, event: &Event) {
        match *event {
            Event::Request { outcome } => self.requests.add(1, &[KeyValue::new("outcome", outcome.as_str())]),
            Event::Incident { kind, .. } => self.incidents.add(1, &[KeyValue::new("kind", kind.as_str())]),
            Event::StoreCall { operation, elapsed, failed } => self.store_duration.record(
                elapsed.as_secs_f64(),
                &[KeyValue::new("operation", operation), KeyValue::new("failed", failed)],
            ),
            Event::Step { outcome } => self.steps.add(1, &[KeyValue::new("outcome", outcome.as_str())]),
            Event::Intervention { action, .. } => {
                self.interventions.add(1, &[KeyValue::new("action", action.as_str())])
            }
            Event::Backlog { backlog } => {
                self.backlog.record(backlog.due, &[KeyValue::new("state", "due")]);
                self.backlog.record(backlog.parked, &[KeyValue::new("state", "parked")]);
                self.oldest_age.record(backlog.oldest_age.as_secs_f64(), &[]);
            }
            Event::Memory { bytes } => self.memory.record(bytes, &[]),
        }
    }
}
