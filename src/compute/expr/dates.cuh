// The proleptic Gregorian calendar, without time zones. Days count from 1970.
#pragma once
#include "base.cuh"

// Within the host's range of years, and far beyond real dates.
constexpr i64 MOST_DAYS = 90000000;
constexpr i64 DAY_SECONDS = 86400;

template <class T>
DEVICE T floor_div(T value, T divisor) {
  return value / divisor - (value % divisor < 0);
}

template <class T>
DEVICE T floor_mod(T value, T divisor) {
  return value % divisor + (value % divisor < 0 ? divisor : 0);
}

DEVICE i32 known_day(i64 day, bool& fault) {
  bool is_known = -MOST_DAYS <= day && day <= MOST_DAYS;
  fault |= !is_known;
  return is_known ? day : 0;
}

DEVICE i64 as_time(i128 time, bool& fault) {
  fault |= time != i64(time);
  return time;
}

// The start of the `stride` that holds `time`, of those that begin at `origin`.
DEVICE i64 start_of_bin(i128 time, i64 stride, i64 origin, bool& fault) {
  i64 distance = as_time(i128(as_time(time, fault)) - origin, fault);
  return as_time(i128(origin) + as_time(i128(distance) - floor_mod(distance, stride), fault),
                 fault);
}

// Months count from January of the year 0, and a month's days from 0.
struct Date {
  i32 month, day;
};

// Years that start in March have their leap day last.
DEVICE i32 first_day_of(i32 month) {
  i32 year = floor_div(month - 2, 12), since_march = floor_mod(month - 2, 12);
  i32 leap_days = floor_div(year, 4) - floor_div(year, 100) + floor_div(year, 400);
  return 365 * year + leap_days + (153 * since_march + 2) / 5 - 719468;
}

// 4,800 months have 146,097 days, which puts the first guess within one month.
DEVICE Date date_of(i32 day) {
  i32 month = floor_div((i64(day) + 719528) * 4800, i64(146097));
  month += (first_day_of(month + 1) <= day) - (first_day_of(month) > day);
  return {month, day - first_day_of(month)};
}

// The first day of the `months` months, of which a year has a whole number, that hold `day`.
DEVICE i32 start_of_period(i32 day, i32 months) {
  return first_day_of(floor_div(date_of(day).month, months) * months);
}

DEVICE i32 days_since_monday(i32 day) { return floor_mod(day + 3, 7); }

// A week belongs to the year that has this day.
DEVICE i32 thursday_of_week(i32 day) { return day - days_since_monday(day) + 3; }

// A day that the new month lacks becomes its last.
DEVICE i32 shift_day(i32 day, i64 months, i64 days, bool& fault) {
  Date date = date_of(day);
  i32 month = date.month + known_day(31 * months, fault) / 31;
  day = known_day(min(first_day_of(month) + date.day, first_day_of(month + 1) - 1), fault);
  return known_day(day + days, fault);
}
