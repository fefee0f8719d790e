"""The English words from which a tool's effect is told."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


READ_VERBS = _words("""
    get list search find read fetch lookup look view describe retrieve count calculate calc compute
    think inspect estimate compare grep glob ls cat diff peek whoami is has can does locate
""")
"""Verbs that are enough to make a read, if nothing speaks against it."""

WEAK_READ_VERBS = _words("""
    check query show display validate verify preview browse analyze analyse summarize summarise
    explain identify determine predict forecast recommend suggest translate convert filter
""")
"""Verbs that also begin the names of writes, as in `check_bag` and `verify_email`."""

DESCRIBING_VERBS = _words("return provide give obtain tell")
"""Verbs with which the descriptions of reads begin, and also those of many writes."""

WRITE_VERBS = _words("""
    accept acknowledge activate add allocate append apply approve assign attach authorize cancel
    clear clone close confirm consume create deactivate decline decrement deduct delete dequeue
    destroy disable disconnect dismiss edit enable enqueue enrol enroll erase execute expire
    generate increment initiate insert install invalidate invite kill mark modify move notify
    overwrite pay persist provision prune publish purge put reactivate reassign reboot redeem
    regenerate register reject remove rename renew reopen replace reschedule resend reserve reset
    resolve restart restore revert revoke rotate save sell send submit subscribe suspend terminate
    toggle truncate unassign uninstall unlock unsubscribe upload upsert wipe withdraw write
""")
"""Verbs of change that are seldom nouns. Anywhere in a name, they make a write."""

WRITE_VERBS_OR_NOUNS = _words("""
    acquire adjust advance archive ask assert ban bill bind block book bookmark build bump buy call
    capture change charge checkin checkout claim click comment commit complete configure connect
    copy credit debit deploy deposit dispatch download draft drop email empty end escalate exchange
    exec export file fill fix flag flush follow fork forward freeze fund grant hide hold import
    index issue join label launch leave like link load lock log login logout make manage merge
    message migrate mute navigate offer open order patch pause pin place play pop post press print
    process pull purchase push rate rebuild record redo refresh refund release reply report request
    resume retry return run schedule select set share ship sign star start stop store swap switch
    sync tag take text touch track trade transfer trigger turn type undo update upgrade void vote
    watch
""")
"""Words that make a write where they stand as the verb: `refund_order`, but not `list_orders`."""

MOSTLY_VERBS = _words("acquire book buy charge fix lock refund set sync update")
"""Those of them that are taken for verbs after "and", even where no article follows."""

NEUTRAL_VERBS = _words("""
    ask build call capture download exec execute export generate load make open print pull request
    resolve run select take
""")
"""Verbs of change that a read can have too, as in `run_report` and `take_screenshot`."""

ACQUIRED = _words("""
    access advance approval authorization cash certificate code compensation consent coupon credit
    discount extension help insurance key lease link loan lock money otp payout permission
    rebate refund reimbursement replacement ride signature slot started taxi token upgrade voucher
""")
"""Things that one can get in the sense of being given them, as in `get_refund`."""

SHOWN_TO_USERS = _words("alert banner dialog notification popup toast warning")
"""Things that are shown to a person, and not to the model."""

INFORMATION = _words("""
    amount availability balance config configuration content count data detail diff eligibility
    history info information inventory level list log metadata mode policy preference
    price read restriction result schema search setting state statistic stats status stock summary
    tree usage weather
""")
"""Nouns for what a read returns. A plural counts too."""

SERVICES = _words("""
    api aws browser calendar confluence crm db docs drive fs gcal gdrive git github gitlab gmail
    google jira kb linear maps mcp notion salesforce slack stripe tool web zendesk
""")
"""Words that often stand before a name's verb."""

CONJUNCTIONS = _words("and or then n")
PREPOSITIONS = _words("for by of from in on to with")
PARTICLES = _words("in out off into up back rid")
"""After a verb, these change its meaning, as in `check_in`. `look_up` is the exception."""

PROGRAM_ARGUMENTS = _words("sql command cmd script statement mutation cypher graphql javascript")
"""Arguments that can make a tool do anything."""

SELECTOR_ARGUMENTS = _words("action operation op method mode verb command type intent")
"""The last words of arguments that choose what a tool does."""

HANDOFF_VERBS = _words("transfer handoff handover hand escalate delegate route connect talk speak")
HANDOFF_FILLERS = _words("off over back call chat conversation customer user session the a an")
RECIPIENTS = _words("""
    human agent operator person representative rep specialist supervisor manager staff assistant
    support team expert colleague
""")
"""Those to whom a conversation is handed."""

MONEY = _words("amount money fund payment currency iban sum cent dollar usd balance wallet asset")
