package catalog

import (
	"maps"
	"slices"
	"strconv"
)

// Slots is how many prompts a server runs at once. It is immutable, and the zero value means that this is not known.
type Slots struct {
	Total int
	// ByModel is nil unless the server is llama-server in router mode, which runs each model as a process with slots of its own.
	ByModel map[string]int
}

// AreTold reports whether the server is of a kind that tells its slots.
func (s Slots) AreTold() bool { return s.Total > 0 || s.ByModel != nil }

// ParseSlots reads llama-server's /props, and gives the zero value for any other text.
func ParseSlots(text []byte) Slots {
	var props struct {
		Slots int `json:"total_slots"`
		Role  string
	}
	decode(text, &props)
	if props.Slots <= 0 && props.Role == "router" {
		return Slots{ByModel: map[string]int{}}
	}
	return Slots{Total: max(props.Slots, 0)}
}

// after returns the slots with what an earlier answer adds to them. A router tells those of a model only while that is loaded.
func (s Slots) after(earlier Slots) Slots {
	if !s.AreTold() {
		return earlier
	}
	if s.ByModel == nil || earlier.ByModel == nil {
		return s
	}
	all := maps.Clone(earlier.ByModel)
	maps.Copy(all, s.ByModel)
	return Slots{ByModel: all}
}

// routerStatus is what a router's list says about the process of one model.
type routerStatus struct {
	Value string
	Args  []string
}

// slots returns the number on the process's command line, or 0.
func (s routerStatus) slots() int {
	option := slices.Index(s.Args, "--parallel")
	if option < 0 || option == len(s.Args)-1 {
		return 0
	}
	count, _ := strconv.Atoi(s.Args[option+1])
	return max(count, 0)
}

type routerEntry struct {
	id       string
	isLoaded bool
	slots    int
}

// maxModelsAsked bounds the questions that one inquiry puts to a router.
const maxModelsAsked = 8

// RouterSlots returns the slots of a router with this list. Where the list does not show a model's, it calls ask
// with the model's id, if that is loaded or is the wanted one. ask returns the text of the model's /props.
func (l *List) RouterSlots(wanted string, ask func(id string) []byte) Slots {
	byModel := map[string]int{}
	asked := 0
	for _, e := range l.entries {
		model := l.ModelOf(Name(e.id))
		count := e.slots
		if count == 0 && (e.isLoaded && asked < maxModelsAsked || model == l.ModelOf(wanted)) {
			count = ParseSlots(ask(e.id)).Total
			asked++
		}
		if count > 0 {
			byModel[model] = count
		}
	}
	return Slots{ByModel: byModel}
}
