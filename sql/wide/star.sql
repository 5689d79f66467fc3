-- join
select c.year, i.brand, sum(s.price * s.quantity) as revenue
from store_sales s join calendar c using (day_id) join items i using (item_id)
where c.month = 11 and i.category = 'category 3'
group by 1, 2 order by revenue desc, 1, 2 limit 100;

-- rollup
select i.category, i.brand, t.state, sum(s.price), avg(s.quantity)
from store_sales s join items i using (item_id) join stores t using (store_id)
group by rollup (i.category, i.brand, t.state)
order by 1 nulls first, 2 nulls first, 3 nulls first limit 100;

-- cube
select c.year, t.state, count(*), sum(s.profit)
from store_sales s join calendar c using (day_id) join stores t using (store_id)
group by cube (c.year, t.state);

-- ranked-rollup
select i.category, i.brand, sum(s.profit) as profit,
  rank() over (partition by grouping(i.brand), i.category order by sum(s.profit) desc) as place
from store_sales s join items i using (item_id)
group by rollup (i.category, i.brand);

-- running-total
select store_id, day_id, sum(sum(price)) over (partition by store_id order by day_id) as total
from store_sales group by store_id, day_id order by total desc, 1, 2 limit 100;

-- best-items
select * from (
  select i.category, i.item_id, sum(s.price) as revenue,
    row_number() over (partition by i.category order by sum(s.price) desc, i.item_id) as place
  from store_sales s join items i using (item_id) group by 1, 2
) where place <= 5;

-- window-over-sales
select count(*), avg(gap) from (
  select day_id - lag(day_id) over (partition by customer_id order by ticket) as gap from web_sales
);

-- union-all
select channel, i.category, sum(price), count(*)
from (select 'store' as channel, * from store_sales union all select 'web', * from web_sales) s
  join items i using (item_id)
group by 1, 2;

-- union-all-rollup
select channel, c.year, c.month, sum(profit)
from (select 'store' as channel, * from store_sales union all select 'web', * from web_sales) s
  join calendar c using (day_id)
group by rollup (channel, c.year, c.month);

-- union
select count(*) from (
  select customer_id, item_id from store_sales union select customer_id, item_id from web_sales
);

-- intersect
select count(*) from (
  select customer_id, day_id from store_sales intersect select customer_id, day_id from web_sales
);

-- year-on-year
with totals as (
  select customer_id, c.year, sum(price) as spent
  from store_sales join calendar c using (day_id) group by 1, 2
)
select later.customer_id, later.spent - earlier.spent as growth
from totals earlier join totals later using (customer_id)
where earlier.year = 2024 and later.year = 2025 order by growth desc, 1 limit 100;
