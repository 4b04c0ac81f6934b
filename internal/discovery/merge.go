package discovery

import (
	"slices"
	"time"
)

// Address is one address of a pool, with what its names say of it.
type Address struct {
	Dial string
	// Sources has the keys of the names that list it. A name that only keeps it is left out if another lists it now.
	Sources []string
	// IsKept is set if it is only in the last answer of names that give no address now.
	IsKept bool
	// DeniedSince is zero unless it is kept although DNS has said since then that its name has no address.
	DeniedSince time.Time
	// Appeared is when it came into the answers, or zero if it was in its name's first.
	Appeared time.Time
	// ListedAt is when the last look-up began that has listed it. One that no server has answered counts too, as it says nothing against it.
	ListedAt time.Time
	// AskedAt is when all its names were last looked up.
	AskedAt time.Time
}

// Merge returns the addresses of some names, each once, in the order of the names and their answers.
func Merge(names []*Name, now time.Time) []*Address {
	var all []*Address
	byDial := map[string]*Address{}
	// Each answer is read once, since a name whose look-up ended between the two passes would be in neither.
	answers := make([]*Answer, len(names))
	for i, n := range names {
		answers[i] = n.Answer()
	}
	// Fresh answers come first, since they outrank kept ones.
	for _, kept := range [...]bool{false, true} {
		for i, n := range names {
			answer := answers[i]
			if (answer.Err != nil) != kept || answer.HasLapsed(now) {
				continue
			}
			listedAt := n.vouchedAt(answer, now)
			for _, dial := range answer.Dials {
				a := byDial[dial]
				if a == nil {
					a = &Address{Dial: dial, IsKept: kept, DeniedSince: answer.DeniedSince, Appeared: answer.sightings[dial].first, AskedAt: answer.AskedAt}
					byDial[dial] = a
					all = append(all, a)
				}
				if a.IsKept == kept && !slices.Contains(a.Sources, n.Key) {
					a.add(n.Key, listedAt, answer.AskedAt)
				}
			}
		}
	}
	return all
}

// vouchedAt returns the ListedAt of the addresses in one of the name's answers.
func (n *Name) vouchedAt(answer *Answer, now time.Time) time.Time {
	switch {
	case n.IsOverdue(now):
		return now
	case isUnanswered(answer.Err):
		return answer.AskedAt
	}
	return answer.ListedAt
}

func (a *Address) add(source string, listedAt, askedAt time.Time) {
	a.Sources = append(a.Sources, source)
	if listedAt.After(a.ListedAt) {
		a.ListedAt = listedAt
	}
	if askedAt.Before(a.AskedAt) {
		a.AskedAt = askedAt
	}
}
