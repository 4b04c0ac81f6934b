package llm

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// This file decides which servers may answer for a model's name. llama-server answers to any name,
// so a request that reaches the wrong one gets another model's answer with status 200.

// cause is why a request is refused.
type cause uint8

const (
	notRefused cause = iota
	// modelIsAway is for a name that only a server which is away or has left has listed.
	modelIsAway
	// listIsMissing is for an unlisted name while a server has yet to give its first list.
	listIsMissing
	// listsDiffer is for an unlisted name that could mean any of several models.
	listsDiffer
	// modelIsDropped is for a name that a server has given up, and that the others never had.
	modelIsDropped
	// serverIsPassedOver is no refusal. It is noted when a request does without a server that has yet to give its list.
	serverIsPassedOver
)

// isNotFound holds if waiting will not help the client.
func (c cause) isNotFound() bool { return c == listsDiffer || c == modelIsDropped }

// verdict says where a request may go, for the sake of its model.
type verdict struct {
	servers survey
	// allows is nil if any server will do.
	allows func(known) bool
	// culprits has the addresses of the servers behind a refusal.
	cause    cause
	culprits []string
	// isInDoubt is set if the verdict is worth the wait for a slow list.
	isInDoubt bool
}

func refuse(why cause, culprits []string) verdict {
	return verdict{allows: func(known) bool { return false }, cause: why, culprits: culprits, isInDoubt: true}
}

// judge applies the rules for model names, which docs/llm.md has as a table.
func (r *request) judge(t *route.Try) verdict {
	if r.call.Model == "" && r.unread == nil {
		return verdict{}
	}
	servers := r.survey(t)
	var v verdict
	if servers.list(r.call.Model) {
		v = servers.judgeListed(r.call.Model)
	} else {
		p := poolOf(t.Pool)
		v = servers.judgeUnlisted(r.call.Model, p.feature.memory.Pool(p.ID), t)
	}
	if v.cause.isNotFound() && r.call.IsLookup {
		// A server says by itself that it lacks a model, if that is all that it is asked.
		v = verdict{}
	}
	v.servers = servers
	return v
}

func (servers survey) judgeListed(model string) verdict {
	isKeyTaken := servers.any(func(s known) bool { return s.IsOwn && s.List.Has(model) })
	return verdict{allows: func(s known) bool {
		if isKeyTaken && s.refusesKey() {
			return false
		}
		return s.List.Has(model) || s.isWithoutList() || s.hidesList()
	}}
}

// judgeUnlisted is for a name that no server lists. The first case that applies decides.
func (servers survey) judgeUnlisted(model string, record catalog.PoolRecord, t *route.Try) verdict {
	hasBase := func(s known) bool { return s.List.HasBaseOf(model) }
	switch absent := servers.absentWith(model, record); {
	case absent != nil:
		return refuse(modelIsAway, absent)
	case !servers.any(known.hasList):
		// Nothing says that these servers differ, or that they have lists at all.
		return verdict{isInDoubt: !servers.any(func(s known) bool { return s.Reply != catalog.NoReply })}
	case !record.AllAnswered && servers.any(known.isAwaited):
		return refuse(listIsMissing, servers.addresses(known.isAwaited))
	case servers.any(hasBase):
		return verdict{allows: hasBase}
	case servers.any(known.isWithoutList):
		return verdict{allows: known.isWithoutList}
	case record.DroppedBy(model, time.Now()) != nil:
		return refuse(modelIsDropped, record.DroppedBy(model, time.Now()))
	}
	return servers.judgeByEquality(t)
}

// absentWith returns the servers that have listed a name, and have left or cannot be asked now.
func (servers survey) absentWith(model string, record catalog.PoolRecord) (addresses []string) {
	for address, remembered := range record.Servers {
		if !remembered.Has(model) {
			continue
		}
		var isAbsent bool
		if member := slices.IndexFunc(servers, func(s known) bool { return s.address == address }); member >= 0 {
			s := servers[member]
			isAbsent = s.isRemembered && (s.List == nil || s.isAway && !s.IsOwn)
		} else {
			isAbsent = !remembered.HasLapsed(time.Now())
		}
		if isAbsent {
			addresses = append(addresses, address)
		}
	}
	slices.Sort(addresses)
	return addresses
}

// versionList is the list that the servers of one version have in common, unless they differ.
type versionList struct {
	digest  uint64
	differs bool
	// isOfDrained is set if the version has only drained servers. Otherwise those do not count.
	isOfDrained bool
}

func (servers survey) listsByVersion() map[int]versionList {
	lists := map[int]versionList{}
	for _, s := range servers {
		if !s.hasList() {
			continue
		}
		common, found := lists[s.version]
		switch {
		case !found || common.isOfDrained && !s.isDrained:
			common = versionList{digest: s.digest(), isOfDrained: s.isDrained}
		case common.isOfDrained == s.isDrained && common.digest != s.digest():
			common.differs = true
		}
		lists[s.version] = common
	}
	return lists
}

// judgeByEquality lets any name stand for the model that all servers of a version have.
// Other versions stay open, so that the request can fail over as any other does.
func (servers survey) judgeByEquality(t *route.Try) verdict {
	lists := servers.listsByVersion()
	isAgreed := func(s known) bool {
		common := lists[s.version]
		return s.hasList() && !common.differs && common.digest == s.digest()
	}
	version := 0
	if t.InVersion {
		version = t.Version
	}
	if own := lists[version]; own.differs && !own.isOfDrained || !servers.any(isAgreed) {
		return refuse(listsDiffer, servers.addresses(func(s known) bool { return s.hasList() && lists[s.version].differs }))
	}
	// A remembered list never chooses a server.
	allows := func(s known) bool { return s.List != nil && isAgreed(s) || s.hidesList() }
	return verdict{allows: allows, isInDoubt: !servers.any(allows)}
}

// rulesOut reports whether the request must not go to a member.
func (v verdict) rulesOut(member int) bool { return v.allows != nil && !v.allows(v.servers[member]) }

// passedOver returns the servers that are kept from a request for want of their first list, where that may surprise:
// the server is up, or the name may be its own.
func (v verdict) passedOver(model string) []string {
	if v.allows == nil {
		return nil
	}
	return v.servers.addresses(func(s known) bool {
		isUp := s.Reply == catalog.Failed || s.Reply == catalog.TimedOut
		return !s.hasAnswered() && !s.isDrained && !v.allows(s) && (isUp || !v.servers.list(model))
	})
}

// Narrow implements route.Constraint. It keeps the request from the servers that may lack its model.
func (r *request) Narrow(t *route.Try) {
	v := r.judge(t)
	for member := range v.servers {
		if v.rulesOut(member) {
			t.Close(member, balance.Unavailable)
		}
	}
}
