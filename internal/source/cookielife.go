package source

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// MaxCookieLife is what browsers cut a longer one to.
const MaxCookieLife = 400 * 24 * time.Hour

var wholeNumber = regexp.MustCompile(`^-?\d+$`)

// CookieLife returns how long the attributes of a Set-Cookie line let the cookie last.
// It follows RFC 6265, section 5.2: the last attribute of a name that can be read counts, and Max-Age
// outranks Expires. limited is not set for a cookie that has neither. A limited life of 0 deletes the cookie.
func CookieLife(attributes string, now time.Time) (life time.Duration, limited bool) {
	hasMaxAge := false
	for attribute := range strings.SplitSeq(attributes, ";") {
		name, value, _ := strings.Cut(attribute, "=")
		name, value = strings.ToLower(strings.TrimSpace(name)), strings.TrimSpace(value)
		switch {
		case name == "max-age" && wholeNumber.MatchString(value):
			// A number out of range comes back as the nearest within it.
			seconds, _ := strconv.ParseInt(value, 10, 32)
			life, limited, hasMaxAge = time.Duration(seconds)*time.Second, true, true
		case name == "expires" && !hasMaxAge:
			if date, valid := parseDate(value); valid {
				life, limited = date.Sub(now), true
			}
		}
	}
	return min(max(life, 0), MaxCookieLife), limited
}

var (
	dateToken = regexp.MustCompile(`[^\t -/;-@\[-\x60{-~]+`)
	// The first of these that fits a token, and has no value yet, takes it.
	dateParts = [...]*regexp.Regexp{
		regexp.MustCompile(`^(\d\d?):(\d\d?):(\d\d?)(?:\D|$)`),
		regexp.MustCompile(`^(\d\d?)(?:\D|$)`),
		regexp.MustCompile(`^(` + strings.Join(months, "|") + `)`),
		regexp.MustCompile(`^(\d{2,4})(?:\D|$)`),
	}
	months = strings.Fields("jan feb mar apr may jun jul aug sep oct nov dec")
)

// parseDate reads a date as browsers do, by RFC 6265, section 5.1.1.
func parseDate(text string) (date time.Time, valid bool) {
	var found [len(dateParts)][]string
	for _, token := range dateToken.FindAllString(strings.ToLower(text), -1) {
		for part, pattern := range dateParts {
			if found[part] != nil {
				continue
			}
			found[part] = pattern.FindStringSubmatch(token)
			if found[part] != nil {
				break
			}
		}
	}
	if slices.ContainsFunc(found[:], func(match []string) bool { return match == nil }) {
		return date, false
	}
	number := func(digits string) int {
		n, _ := strconv.Atoi(digits)
		return n
	}
	hour, minute, second := number(found[0][1]), number(found[0][2]), number(found[0][3])
	day, year := number(found[1][1]), number(found[3][1])
	if year < 70 {
		year += 2000
	} else if year < 100 {
		year += 1900
	}
	date = time.Date(year, time.Month(slices.Index(months, found[2][1])+1), day, hour, minute, second, 0, time.UTC)
	return date, year > 1600 && hour < 24 && minute < 60 && second < 60 && date.Day() == day
}
