//! The executor on Redis beside the least that a claim and a completion can cost: a `SET NX`, and one script that checks the owner.

use std::sync::Arc;

use once::Once;
use once::store::RedisStore;
use once_rig::{Kind, Server};
use redis::aio::ConnectionManager;

use crate::executor::{ROUNDS, arm, empty, empty_work, rounds};
use crate::{median, spread, table};

const COMPLETE: &str = "
    if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
    return 1";
const DAY_MS: u64 = 24 * 3600 * 1000;

pub async fn beside_the_floor(callers: Vec<usize>) {
    let server = Server::start(Kind::Redis).await;
    let mut connection = ConnectionManager::new(redis::Client::open(server.url()).unwrap()).await.unwrap();
    let script: String = redis::cmd("SCRIPT").arg("LOAD").arg(COMPLETE).query_async(&mut connection).await.unwrap();
    let once = Once::builder().store(RedisStore::connect(&server.url()).await.unwrap()).build().unwrap();
    let arms = [
        arm((connection, Arc::<str>::from(script)), |(mut connection, script), key| async move {
            let owner = uuid::Uuid::new_v4();
            let mut claim = redis::cmd("SET");
            claim.arg(&key).arg(owner.as_bytes()).arg("NX").arg("PX").arg(30_000);
            assert!(claim.query_async::<bool>(&mut connection).await?);
            empty().await?;
            let mut complete = redis::cmd("EVALSHA");
            complete.arg(&*script).arg(1).arg(&key).arg(owner.as_bytes()).arg("null").arg(DAY_MS);
            assert!(complete.query_async::<bool>(&mut connection).await?);
            Ok(())
        }),
        empty_work(once.operation("charge")),
    ];
    table(
        &format!("Empty work on Redis: medians of {ROUNDS} rounds"),
        &["Callers", "Floor, a second", "`once`, × that"],
    );
    for callers in if callers.is_empty() { vec![1, 16, 64] } else { callers } {
        let rounds = rounds(&arms, callers).await;
        let floor = median(rounds.map(|rates| rates[0]));
        println!("| {callers} | {floor:.0} | {} |", spread(rounds.map(|rates| rates[1] / rates[0])));
    }
}
