-- all-flat
select * from web_sales;

-- all-nested
select * from logs;

-- first-ten
select * from visits limit 10;

-- first-ten-matches
select * from visits where ad_engine = 3 limit 10;

-- latest-ten
select * from store_sales order by ticket desc limit 10;

-- lookup
select * from visits where row_id = 1234;

-- range
select sum(price) from store_sales where ticket between 1000 and 6000;

-- tiny-file
select * from tiny where id > 3;

-- tiny-file-sum
select sum(id) from tiny;
