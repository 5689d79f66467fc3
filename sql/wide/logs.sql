-- by-status
select http['status'] as status, count(*), avg(http['millis']) from logs group by 1;

-- errors-by-country
select service, http['client']['country'] as country, count(*) as n from logs
where http['status'] >= 500 group by 1, 2 order by n desc, 1, 2 limit 20;

-- by-hour
select date_trunc('hour', logged_at) as h, level, count(*) from logs group by 1, 2;

-- text-search
select count(*) from logs where message like '%harbor%' and level <> 'debug';

-- text-search-in-any-case
select count(*) from logs where lower(message) like '%harbor%';

-- text-pattern
select count(*) from logs where message ~ '.*took [0-9]{4,} ms.*';

-- by-path-prefix
select split_part(http['path'], '/', 2) as prefix, count(*) as n from logs
group by 1 order by n desc, 1 limit 20;

-- has-tag
select count(*) from logs where array_has(tags, 'tag 7');

-- by-tag
select tag, count(*) from (select unnest(tags) as tag from logs) group by 1;

-- span-counts
select array_length(spans) as n, count(*) from logs group by 1;

-- slowest-whole-rows
select * from logs order by http['millis'] desc, logged_at limit 10;

-- percentiles
select service, median(http['millis']) from logs group by 1;
