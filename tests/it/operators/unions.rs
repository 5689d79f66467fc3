//! `UNION` under the device's other operators.

use super::{Both, TINY_BATCHES};
use crate::sql::support::{assert_mentions, run};

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_union_stays_on_the_device_under_any_operator() {
    let both = Both::new(60, 2500).await;
    run(&both.ours, TINY_BATCHES).await;
    let rows = "(select 1 as z, id, n, s from t union all select 2, id, null, phrase from u \
        union all select 3, n, id, s from t where id < 0 union all select 4, id, n, s from m)";
    for sql in [
        format!("select z, count(*), count(n), max(s) from {rows} group by z"),
        format!("select id, s from {rows} order by s, id limit 30"),
        format!("select l.z, r.id from {rows} l join u r on l.id = r.n where r.id < 40"),
        format!("select l.id, r.z from t l left join {rows} r on l.n = r.id where l.id < 40"),
        "select n, s from t union select id, s from u".into(),
        "select n, sum(c) from (select n, count(*) as c from t group by n \
            union all select n, count(*) from u group by n) group by n"
            .into(),
    ] {
        assert_mentions(&both.on_device(&sql).await.explain(), &["GpuUnionExec"]);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_union_for_the_host_is_the_hosts() {
    let both = Both::new(61, 300).await;
    for sql in [
        "select id from t union all select n from u",
        "select count(*) from (select id from t union all select n from u limit 50)",
        "select median(id) from (select id from t union all select n from u)",
        "(select id from t order by id limit 5) union all (select id from u order by id limit 5) order by id",
    ] {
        both.same_rows(sql).await;
    }
}
