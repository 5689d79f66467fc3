-- rows
select count(*) from visits;

-- rows-with-ads
select count(*) from visits where ad_engine <> 0;

-- sums
select sum(ad_engine), count(*), avg(screen_width) from visits;

-- mean-of-bigint
select avg(user_id) from visits;

-- distinct-users
select count(distinct user_id) from visits;

-- distinct-phrases
select count(distinct search_phrase) from visits;

-- date-range
select min(event_date), max(event_date) from visits;

-- by-ad-engine
select ad_engine, count(*) as n from visits where ad_engine <> 0
group by ad_engine order by n desc, ad_engine;

-- users-by-region
select region_id, count(distinct user_id) as users from visits
group by region_id order by users desc, region_id limit 10;

-- mixed-by-region
select region_id, sum(ad_engine), count(*) as n, avg(screen_width), count(distinct user_id)
from visits group by region_id order by n desc, region_id limit 10;

-- users-by-model
select phone_model, count(distinct user_id) as users from visits where phone_model <> ''
group by phone_model order by users desc, phone_model limit 10;

-- users-by-brand-and-model
select phone_brand, phone_model, count(distinct user_id) as users from visits
where phone_model <> '' group by 1, 2 order by users desc, 1, 2 limit 10;

-- top-phrases
select search_phrase, count(*) as n from visits where search_phrase <> ''
group by 1 order by n desc, 1 limit 10;

-- users-by-phrase
select search_phrase, count(distinct user_id) as users from visits where search_phrase <> ''
group by 1 order by users desc, 1 limit 10;

-- top-engines-and-phrases
select search_engine, search_phrase, count(*) as n from visits where search_phrase <> ''
group by 1, 2 order by n desc, 1, 2 limit 10;

-- top-users
select user_id, count(*) as n from visits group by 1 order by n desc, 1 limit 10;

-- top-users-and-phrases
select user_id, search_phrase, count(*) as n from visits
group by 1, 2 order by n desc, 1, 2 limit 10;

-- any-users-and-phrases
select user_id, search_phrase, count(*) from visits group by 1, 2 limit 10;

-- top-users-minutes-and-phrases
select user_id, extract(minute from event_time) as m, search_phrase, count(*) as n from visits
group by 1, 2, 3 order by n desc, 1, 2, 3 limit 10;

-- one-user
select user_id from visits where user_id = 2654435761000003000;

-- url-contains
select count(*) from visits where url like '%harbor%';

-- phrases-of-urls
select search_phrase, min(url), count(*) as n from visits
where url like '%harbor%' and search_phrase <> '' group by 1 order by n desc, 1 limit 10;

-- phrases-of-titles
select search_phrase, min(url), min(title), count(*) as n, count(distinct user_id) from visits
where title like '%Harbor%' and url not like '%.harbor.%' and search_phrase <> ''
group by 1 order by n desc, 1 limit 10;

-- earliest-whole-rows
select * from visits where url like '%harbor%' order by event_time, row_id limit 10;

-- phrases-by-time
select search_phrase from visits where search_phrase <> '' order by event_time, row_id limit 10;

-- phrases-in-order
select search_phrase from visits where search_phrase <> '' order by search_phrase limit 10;

-- phrases-by-time-and-text
select search_phrase from visits where search_phrase <> ''
order by event_time, search_phrase limit 10;

-- url-length-by-site
select site_id, avg(length(url)) as mean, count(*) from visits where url <> ''
group by 1 having count(*) > 100 order by mean desc, 1 limit 25;

-- referrers-by-host
select regexp_replace(referrer, '^[a-z]+://(?:m\.)?([^/]*).*$', '\1') as host,
  avg(length(referrer)) as mean, count(*), min(referrer)
from visits where referrer <> '' group by 1 having count(*) > 100 order by mean desc, 1 limit 25;

-- ninety-sums
select
  sum(screen_width + 0), sum(screen_width + 1), sum(screen_width + 2), sum(screen_width + 3),
  sum(screen_width + 4), sum(screen_width + 5), sum(screen_width + 6), sum(screen_width + 7),
  sum(screen_width + 8), sum(screen_width + 9), sum(screen_width + 10), sum(screen_width + 11),
  sum(screen_width + 12), sum(screen_width + 13), sum(screen_width + 14), sum(screen_width + 15),
  sum(screen_width + 16), sum(screen_width + 17), sum(screen_width + 18), sum(screen_width + 19),
  sum(screen_width + 20), sum(screen_width + 21), sum(screen_width + 22), sum(screen_width + 23),
  sum(screen_width + 24), sum(screen_width + 25), sum(screen_width + 26), sum(screen_width + 27),
  sum(screen_width + 28), sum(screen_width + 29), sum(screen_width + 30), sum(screen_width + 31),
  sum(screen_width + 32), sum(screen_width + 33), sum(screen_width + 34), sum(screen_width + 35),
  sum(screen_width + 36), sum(screen_width + 37), sum(screen_width + 38), sum(screen_width + 39),
  sum(screen_width + 40), sum(screen_width + 41), sum(screen_width + 42), sum(screen_width + 43),
  sum(screen_width + 44), sum(screen_width + 45), sum(screen_width + 46), sum(screen_width + 47),
  sum(screen_width + 48), sum(screen_width + 49), sum(screen_width + 50), sum(screen_width + 51),
  sum(screen_width + 52), sum(screen_width + 53), sum(screen_width + 54), sum(screen_width + 55),
  sum(screen_width + 56), sum(screen_width + 57), sum(screen_width + 58), sum(screen_width + 59),
  sum(screen_width + 60), sum(screen_width + 61), sum(screen_width + 62), sum(screen_width + 63),
  sum(screen_width + 64), sum(screen_width + 65), sum(screen_width + 66), sum(screen_width + 67),
  sum(screen_width + 68), sum(screen_width + 69), sum(screen_width + 70), sum(screen_width + 71),
  sum(screen_width + 72), sum(screen_width + 73), sum(screen_width + 74), sum(screen_width + 75),
  sum(screen_width + 76), sum(screen_width + 77), sum(screen_width + 78), sum(screen_width + 79),
  sum(screen_width + 80), sum(screen_width + 81), sum(screen_width + 82), sum(screen_width + 83),
  sum(screen_width + 84), sum(screen_width + 85), sum(screen_width + 86), sum(screen_width + 87),
  sum(screen_width + 88), sum(screen_width + 89)
from visits;

-- by-engine-and-ip
select search_engine, client_ip, count(*) as n, sum(is_refresh), avg(screen_width) from visits
where search_phrase <> '' group by 1, 2 order by n desc, 1, 2 limit 10;

-- searches-by-visit-and-ip
select visit_id, client_ip, count(*) as n, sum(is_refresh), avg(screen_width) from visits
where search_phrase <> '' group by 1, 2 order by n desc, 1, 2 limit 10;

-- by-visit-and-ip
select visit_id, client_ip, count(*) as n, sum(is_refresh), avg(screen_width) from visits
group by 1, 2 order by n desc, 1, 2 limit 10;

-- top-urls
select url, count(*) as n from visits group by url order by n desc, url limit 10;

-- top-urls-and-constant
select 7 as tag, url, count(*) as n from visits group by 1, 2 order by n desc, url limit 10;

-- by-derived-keys
select client_ip, client_ip - 1, client_ip - 2, client_ip - 3, count(*) as n from visits
group by 1, 2, 3, 4 order by n desc, 1 limit 10;

-- site-urls
select url, count(*) as n from visits
where site_id = 16 and event_date between date '2026-07-01' and date '2026-07-31'
  and is_uncounted = 0 and is_refresh = 0 and url <> ''
group by 1 order by n desc, 1 limit 10;

-- site-titles
select title, count(*) as n from visits
where site_id = 16 and event_date between date '2026-07-01' and date '2026-07-31'
  and is_uncounted = 0 and is_refresh = 0 and title <> ''
group by 1 order by n desc, 1 limit 10;

-- site-links
select url, count(*) as n from visits
where site_id = 16 and event_date between date '2026-07-01' and date '2026-07-31'
  and is_refresh = 0 and is_link <> 0 and is_download = 0
group by 1 order by n desc, 1 limit 10 offset 1000;

-- site-sources
select traffic_source, search_engine, ad_engine,
  case when search_engine = 0 and ad_engine = 0 then referrer else '' end, url, count(*) as n
from visits
where site_id = 16 and event_date between date '2026-07-01' and date '2026-07-31' and is_refresh = 0
group by 1, 2, 3, 4, 5 order by n desc, 1, 2, 3, 4, 5 limit 10 offset 1000;

-- site-one-referrer
select url_hash, event_date, count(*) as n from visits
where site_id = 16 and event_date between date '2026-07-01' and date '2026-07-31'
  and is_refresh = 0 and traffic_source in (1, 6) and referrer_hash = 2654435761000003
group by 1, 2 order by n desc, 1, 2 limit 10 offset 100;

-- site-window-sizes
select window_width, window_height, count(*) as n from visits
where site_id = 16 and event_date between date '2026-07-01' and date '2026-07-31'
  and is_refresh = 0 and is_uncounted = 0 and url_hash = 2654435761000003
group by 1, 2 order by n desc, 1, 2 limit 10 offset 10000;

-- site-minutes
select date_trunc('minute', event_time) as m, count(*) from visits
where site_id = 16 and event_date between date '2026-07-14' and date '2026-07-15'
  and is_refresh = 0 and is_uncounted = 0
group by 1 order by 1 limit 10 offset 1000;
