"""What a company's administrator sets on the objects in the emulator."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from harness.bigquery import BigQuery
from harness.emulator import ADMINISTRATOR, SERVICE_ACCOUNT
from harness.stack import Stack

TAG = "projects/bq-cdc-emulated/locations/us/taxonomies/1/policyTags/2"
ANALYST = "user:analyst@example.com"
# BigQuery allows five changes to a table within so many seconds.
RATE_WINDOW_S = 10


class Administrator:
    def __init__(self, stack: Stack) -> None:
        if stack.emulator is None:
            raise ValueError("only the emulator's project may be changed")
        self.stack, self.bq, self.emulator = stack, stack.bq, stack.emulator
        self.dataset = f"datasets/{self.bq.dataset}"

    def create_dataset(self, **properties: Any) -> None:
        reference = {"datasetId": self.bq.dataset}
        self.bq.request("POST", "datasets", json={"datasetReference": reference, **properties})

    def call(self, method: str, path: str, **arguments: Any) -> dict[str, Any]:
        """`path` begins with a table's name."""
        return self.bq.request(method, f"{self.dataset}/tables/{path}", **arguments)

    def patch(self, table: str, **properties: Any) -> None:
        self.emulator.advance(RATE_WINDOW_S)
        self.call("PATCH", table, json=properties)
        self.emulator.advance(RATE_WINDOW_S)

    def columns(self, table: str) -> dict[str, dict[str, Any]]:
        return {field["name"]: field for field in self.call("GET", table)["schema"]["fields"]}

    def patch_column(self, table: str, column: str, **properties: Any) -> None:
        columns = self.columns(table)
        columns[column] |= properties
        self.patch(table, schema={"fields": list(columns.values())})

    def tag(self, table: str, column: str) -> None:
        """Only the sidecar and the administrator read the column from then on."""
        self.emulator.set_tag(TAG, readers=[SERVICE_ACCOUNT, ADMINISTRATOR])
        self.patch_column(table, column, policyTags={"names": [TAG]})

    def tagged(self, table: str) -> list[str]:
        return [
            name for name, field in self.columns(table).items() if field.get("policyTags", {}).get("names")
        ]

    def allow(self, table: str, policy: str, predicate: str, *members: str) -> None:
        grantees = ", ".join(f'"{member}"' for member in members)
        self.bq.query(
            f"CREATE OR REPLACE ROW ACCESS POLICY {policy} ON {table} GRANT TO ({grantees}) FILTER USING ({predicate})"
        )

    def restrict(self, table: str, predicate: str) -> None:
        """The analyst reads only these rows from then on."""
        self.allow(table, "whole", "TRUE", SERVICE_ACCOUNT, ADMINISTRATOR)
        self.allow(table, "part", predicate, ANALYST)

    def policies(self, table: str) -> dict[str, str]:
        listed = self.call("GET", f"{table}/rowAccessPolicies").get("rowAccessPolicies", [])
        return {
            policy["rowAccessPolicyReference"]["policyId"]: policy["filterPredicate"] for policy in listed
        }

    def grants(self, table: str) -> list[dict[str, Any]]:
        return list(self.call("POST", f"{table}:getIamPolicy", json={}).get("bindings", []))

    @contextmanager
    def signed_in(self, member: str) -> Iterator[BigQuery]:
        with closing(BigQuery(self.stack.destination)) as client:
            client.sign_in(member)
            yield client
