package consistentring

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const (
	maxHeadroom = 1_000_000
	maxText     = 256

	// defaultMaxBody lies above what LLM APIs accept in one request.
	defaultMaxBody = body.Memory / 2
)

// compile checks every option as far as that takes no pool, and fills in the defaults.
func (s *Selection) compile() (d cluster.Definition, sources []source.Source, err error) {
	d.Name, d.LogKeys, d.Rule = strings.TrimSpace(s.Name), s.LogKeys, balance.DefaultRule()
	d.Rule.AutoHeadroom = s.Headroom == nil
	d.Placement.Layout = cmp.Or(strings.ToLower(strings.TrimSpace(s.Layout)), "native")
	var failures [12]error
	if s.Name != "" {
		if _, err := cleanText(s.Name); err != nil {
			failures[0] = &placement.OptionError{Option: "name", Err: err}
		}
	}
	sources, failures[1] = s.sources()
	d.Placement.VNodes, failures[2] = inRange("vnodes", s.VNodes, 0, 1, ring.MaxPoints)
	d.Rule.Headroom, failures[3] = inRange("headroom", s.Headroom, d.Rule.Headroom, 0, maxHeadroom)
	d.Rule.Replicas, failures[4] = inRange("replicas", s.Replicas, 1, 1, ring.MaxMembers)
	d.Rule.Factor, failures[5] = balanceFactor(s.BalanceFactor)
	d.Rule.SlowStart, failures[6] = durationOrOff("slow_start", s.SlowStart)
	d.Placement.Weight, failures[7] = byUpstream("weight", s.Weight, cleanWeight)
	d.Placement.Identity, failures[8] = byUpstream("identity", s.Identity, cleanText)
	d.Placement.Backup, failures[9] = backups(s.Backup)
	_, failures[10] = inRange("max_body", s.MaxBody, 0, 1, body.Memory/2)
	d.Pin, failures[11] = s.pinOptions(sources, d.Rule.Replicas)
	if err := cmp.Or(failures[:]...); err != nil {
		return d, nil, err
	}
	if d.Cookie, err = s.cookieOptions(d.Pin, sources); err != nil {
		return d, nil, err
	}
	if d.Placement.Versions, err = s.versions(); err != nil {
		return d, nil, err
	}
	if s.copies, err = s.copyOptions(d.Pin != nil); err != nil {
		return d, nil, err
	}
	d.MoveOnPageLoad = s.Pin != nil && isWord(s.Pin.Move, "page_load")
	d.Placement.Replicas = d.Rule.Replicas
	for _, source := range sources {
		d.Placement.Key = append(d.Placement.Key, source.String())
	}
	return d, sources, d.Placement.Check()
}

func (s *Selection) sources() (sources []source.Source, err error) {
	if len(s.Key) == 0 {
		return []source.Source{{Source: "uri"}}, nil
	}
	for _, configured := range s.Key {
		clean, err := source.Source(configured).Clean()
		if err != nil {
			return nil, &placement.OptionError{Option: "key", Err: err}
		}
		if slices.ContainsFunc(sources, func(earlier source.Source) bool { return earlier.String() == clean.String() }) {
			return nil, placement.Refuse("key", "%q is repeated; keep one", clean)
		}
		sources = append(sources, clean)
	}
	return sources, nil
}

func inRange(option string, value *int, fallback, least, most int) (int, error) {
	if value == nil {
		return fallback, nil
	}
	if *value < least || *value > most {
		return 0, placement.Refuse(option, "%d is out of range; use %d to %d", *value, least, most)
	}
	return *value, nil
}

func isWord(text, word string) bool { return strings.EqualFold(strings.Trim(text, `" `), word) }

func balanceFactor(raw json.RawMessage) (float64, error) {
	factor := balance.DefaultRule().Factor
	switch {
	case isWord(string(raw), "off"):
		return 0, nil
	case raw != nil && json.Unmarshal(raw, &factor) != nil:
		return 0, placement.Refuse("balance_factor", "%s is not a number; use 1 to 10, or off", raw)
	case factor >= 100 && factor <= 1000:
		return 0, placement.Refuse("balance_factor", "%v is out of range; it is a ratio, not a percentage, so use %v", factor, factor/100)
	case factor < 1 || factor > 10:
		return 0, placement.Refuse("balance_factor", "%v is out of range; use 1 to 10, or off", factor)
	}
	return factor, nil
}

func durationOrOff(option string, raw json.RawMessage) (time.Duration, error) {
	var duration caddy.Duration
	if raw != nil && !isWord(string(raw), "off") && (json.Unmarshal(raw, &duration) != nil || duration < 0) {
		return 0, placement.Refuse(option, "%s is not a duration of 0 or more; use one like 30s, or off", raw)
	}
	return time.Duration(duration), nil
}

func cleanWeight(weight float64) (float64, error) {
	if !(weight >= 0) || math.IsInf(weight, 0) {
		return 0, fmt.Errorf("%v is out of range; use a finite number of 0 or more", weight)
	}
	return weight, nil
}

func cleanText(text string) (string, error) {
	text = strings.TrimSpace(text)
	if text == "" || len(text) > maxText {
		return "", fmt.Errorf("the text has %d bytes; use 1 to %d", len(text), maxText)
	}
	return text, nil
}

func (s *Selection) maxBody() int {
	if s.MaxBody == nil {
		return defaultMaxBody
	}
	return *s.MaxBody
}

func backups(typed []string) ([]string, error) {
	listed := map[string]float64{}
	for _, upstream := range typed {
		if _, repeated := listed[upstream]; repeated {
			return nil, &placement.OptionError{Option: "backup", Upstream: upstream, Err: errRepeated}
		}
		listed[upstream] = 0
	}
	addresses, err := byUpstream("backup", listed, cleanWeight)
	return slices.Sorted(maps.Keys(addresses)), err
}

var errRepeated = errors.New("is repeated; keep one")

// byUpstream keys an option's values by canonical address.
func byUpstream[V string | float64](option string, typed map[string]V, clean func(V) (V, error)) (map[string]V, error) {
	values := make(map[string]V, len(typed))
	for _, upstream := range slices.Sorted(maps.Keys(typed)) {
		value, err := clean(typed[upstream])
		for _, address := range placement.Expand(upstream) {
			if _, repeated := values[address]; repeated {
				err = errRepeated
			}
			if err != nil {
				return nil, &placement.OptionError{Option: option, Upstream: address, Err: err}
			}
			values[address] = value
		}
		if len(values) > ring.MaxMembers {
			return nil, placement.Refuse(option, "is given for more than the %d members that a ring can have; narrow the port range", ring.MaxMembers)
		}
	}
	return values, nil
}
